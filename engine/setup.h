#pragma once

#include <deepshard/common/log.h>
#include <deepshard/engine/engine.h>
#include <deepshard/kernels/cpu_options.h>

namespace deepshard::engine {

torch_ext::CpuOptions cpu_options_of(const Config& config, int threads);
/// Collective. Tests the LibTorch hooks that an engine with this config needs from its start.
void self_test_hooks(const Config& config, const Group& world);
GroupOptions group_options(const Config& config);

/// Warns if the ranks cannot have the transport that the config asks for, or that GPUs should have.
void report_transport(const Config& config, const Mesh& mesh, at::Device where, const Log& log);

struct ResolvedConfig {
  Config config;
  std::vector<std::string> settings;  ///< "key = value", without those that may differ by rank
  Log log;                            ///< silent except on rank 0
};

/// Collective. Logs the findings, and throws on all ranks if any is an error or if ranks differ.
ResolvedConfig resolve_config(const ConfigSource& source, const Options& options,
                              const Group& world);

/// Collective. How many threads the engine's calls use: by default, this rank's share of its host's
/// cores.
int thread_count(const CpuConfig& config, const Group& world);

}  // namespace deepshard::engine
