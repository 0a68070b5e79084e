#pragma once

#include <c10/core/Device.h>
#include <deepshard/config_schemas/api.h>

namespace deepshard {

enum class DeviceChoice {
  automatic,  ///< a GPU if this build and this machine have one, and else the CPU
  cpu,
  cuda,
};

/// The device for this rank, which also becomes this thread's current one. A host's ranks take its
/// GPUs in turn, by the local rank that mpirun or Slurm gives them. Throws Error if a GPU is asked
/// for and there is none.
DEEPSHARD_API c10::Device local_device(DeviceChoice choice = DeviceChoice::automatic);

}  // namespace deepshard
