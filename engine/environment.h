#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/common/log.h>
#include <deepshard/engine/engine.h>
#include <deepshard/torch_ext/execution_context.h>

namespace deepshard::engine {

struct ResolvedConfig {
  Config config;
  std::vector<std::string> settings;  ///< "key = value", without those that may differ by rank
  Log log;                            ///< silent except on rank 0
};

/// What all parts of an engine share, and none changes.
struct Environment : ResolvedConfig {
  /// Collective. Logs the config's findings, and tests the LibTorch hooks that the config needs.
  /// Throws on all ranks if a finding is an error, or if the ranks' configs differ.
  Environment(const ConfigSource& source, const Options& options, const Group& world);
  /// Returns the allocator's cache to the system.
  ~Environment();
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;

  void log_lines(const std::vector<std::string>& lines) const;
  /// Returns the cached memory that has not been used for so many steps to the system.
  void trim_cache(int64_t idle_steps) const;

  Mesh mesh;
  torch_ext::CpuOptions cpu_options;
  std::shared_ptr<const void> determinism;  ///< null without `deterministic_mode`
};

GroupOptions group_options(const Config& config);

/// Warns if the ranks cannot have the transport that the config asks for, or that GPUs should have.
void report_transport(const Config& config, const Mesh& mesh, at::Device where, const Log& log);

/// Collective. How many threads the engine's calls use: by default, this rank's share of its host's
/// cores.
int thread_count(const CpuConfig& config, const Group& world);

}  // namespace deepshard::engine
