#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace deepshard::engine {

/// A GPU's published figures. Rates are per second, and those of matmuls are for dense matrices.
struct Gpu {
  std::string_view name;
  double bytes;
  double fp32_flops;
  double tf32_flops;
  double half_flops;  ///< in bf16 or fp16
  double fp8_flops;   ///< 0 if it has no FP8
  double memory_bandwidth;
  double link_bandwidth;  ///< to the host's other GPUs, in each direction
};

/// Throws an Error that lists the known names, unless this is one.
const Gpu& gpu_named(const std::string& name);

/// Returns the bytes per second that a host can send to the others. `network` is a known name, or a
/// number of gigabits per second. Throws Error otherwise.
double network_bandwidth(const std::string& network, int64_t gpus_per_host);

struct Cluster {
  Gpu gpu;
  int64_t gpus_per_host;
  double network_bandwidth;
};

}  // namespace deepshard::engine
