#pragma once

#include <deepshard/comm/group.h>

#include <string>

namespace deepshard::launcher {

/// Collective. Returns the device that --device selects, which has the same type on all ranks.
at::Device choose_device(const std::string& flag, const Group& world);

/// Returns a description such as "cuda:0 (NVIDIA H100, 79.2 GiB)".
std::string describe_device(at::Device where);

/// Returns the peak memory of the tensors on an accelerator, or nullopt for a CPU.
std::optional<int64_t> peak_bytes(at::Device where);

}  // namespace deepshard::launcher
