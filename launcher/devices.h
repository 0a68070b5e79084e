#pragma once

#include <deepshard/comm/group.h>

#include <string>

namespace deepshard::launcher {

/// Collective. The device that --device stands for, which is of one type on all ranks.
at::Device choose_device(const std::string& flag, const Group& world);

/// Such as "cuda:0 (NVIDIA H100, 79.2 GiB)".
std::string describe_device(at::Device where);

/// Of tensors on an accelerator; empty for a CPU.
std::optional<int64_t> peak_bytes(at::Device where);

}  // namespace deepshard::launcher
