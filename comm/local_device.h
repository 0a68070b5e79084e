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

/// The device for this rank, which also becomes this thread's current one. A host's ranks take its
/// GPUs in turn, by the local rank that their launcher gives them. Throws Error if a GPU is asked
/// for and there is none, or if there are several and the launcher gives no local rank.
DEEPSHARD_API c10::Device local_device(DeviceChoice choice = DeviceChoice::automatic);

/// Collective. Likewise, under any launcher: without a local rank, the hosts' names give it.
DEEPSHARD_API c10::Device local_device(const Group& world,
                                       DeviceChoice choice = DeviceChoice::automatic);

}  // namespace deepshard
