#pragma once

#include <deepshard/device/tuning.h>
#include <deepshard/engine/engine.h>

namespace deepshard::engine {

using Log = std::function<void(const std::string&)>;

device::Tuning tuning_of(const Config& config);
GroupOptions group_options(const Config& config);

/// The user's log, or stderr, on rank 0. Silent elsewhere.
Log log_for(const Options& options, const Group& world);

/// Warns if the ranks cannot have the transport that the config asks for, or that GPUs should have.
void report_transport(const Config& config, const Mesh& mesh, at::Device where, const Log& log);

struct Agreement {
  Config config;
  std::vector<std::string> settings;  ///< "key = value", without those that may differ by rank
};

/// Collective. Logs the findings, and throws on all ranks if any is an error or if ranks differ.
Agreement agree_on_config(const ConfigSource& source, const Options& options, const Group& world,
                          const Log& log);

/// Collective. Gives this rank its share of the host's cores for as long as it lives.
class ThreadCount {
 public:
  ThreadCount(const CpuConfig& config, const Group& world);
  ~ThreadCount();
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
};

}  // namespace deepshard::engine
