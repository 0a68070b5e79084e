#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/common/log.h>
#include <deepshard/engine/binding_options.h>
#include <deepshard/engine/engine.h>
#include <deepshard/torch_ext/execution_context.h>

namespace deepshard::engine {

/// The config that all ranks have agreed on.
struct ResolvedConfig {
  Config config;
  std::vector<std::string> settings;  ///< "key = value", without those that may differ by rank
  Log log;                            ///< silent except on rank 0
};

/// The state that all parts of an engine share, and that none of them changes.
struct Environment : ResolvedConfig {
  /// Collective. Logs the config's findings, and tests the LibTorch hooks that the config needs.
  /// Throws on all ranks if a finding is an error, or if the ranks' configs differ.
  Environment(const ConfigSource& source, const Options& options, BindingOptions of_binding,
              const Group& world);
  /// Frees the allocator's cache.
  ~Environment();
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;

  void log_lines(const std::vector<std::string>& lines) const;
  /// Frees the cached memory that has not been used for `unused_steps` steps.
  void trim_cache(int64_t unused_steps) const;

  BindingOptions binding;
  Mesh mesh;
  torch_ext::CpuOptions cpu_options;
  torch_ext::SequenceOptions sequence;
  std::shared_ptr<const void> determinism;  ///< null without `deterministic_mode`
  std::shared_ptr<const void> tf32;         ///< null without `deepshard.tf32`
  bool has_client_optimizer;
};

GroupOptions group_options(const Config& config);

/// Collective. Warns if the ranks cannot have the transport that the config asks for, or that GPUs
/// should have.
void report_transport(const Config& config, const Mesh& mesh, at::Device where, const Log& log);

/// Collective. Returns the number of threads that the engine's calls use. By default, that is this
/// rank's share of its host's cores.
int thread_count(const CpuConfig& config, const Group& world);

}  // namespace deepshard::engine
