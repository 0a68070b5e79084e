#pragma once

#include <c10/core/Device.h>
#include <deepshard/comm/group.h>
#include <deepshard/common/api.h>

namespace deepshard {

enum class DeviceChoice {
  automatic,  ///< a GPU if this build and this machine have one, and else the CPU
  cpu,
  cuda,
};

/// Returns the device for this rank, and makes it this thread's current device. A host's ranks take
/// its GPUs in turn, by the local rank that their launcher gives them. Throws Error if a GPU is
/// asked for and there is none, or if there are several and the launcher gives no local rank.
DEEPSHARD_API c10::Device local_device(DeviceChoice choice = DeviceChoice::automatic);

/// Collective. Returns this rank's device and makes it current, under any launcher. If the launcher
/// gives no local rank, it is derived from the ranks' host names.
DEEPSHARD_API c10::Device local_device(const Group& world,
                                       DeviceChoice choice = DeviceChoice::automatic);

}  // namespace deepshard
