#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/engine/estimate/hardware.h>

namespace deepshard::engine {

/// Returns the time in which each GPU sends `within_host` bytes to its neighbours, while each host
/// sends `by_host` bytes to the others.
double transfer_seconds(const Cluster& cluster, double within_host, double by_host);

/// What a rank has done in some part of a dry run.
struct DryTotals {
  double seconds = 0;
  double compute_seconds = 0;  ///< of `seconds`; in the rest, compute waits for communication
  double collectives = 0;      ///< NCCL's launches
  double sent = 0;             ///< bytes
  double sent_by_host = 0;     ///< bytes that its host's GPUs have sent to other hosts
  double control_messages = 0;

  /// Returns this plus `factor` times `other`.
  DryTotals plus(const DryTotals& other, double factor) const;
};

/// Lets an engine run in this process as rank 0 of a job on a cluster that does not exist. Its
/// model must be on `device()`, which computes nothing, and every other rank seems to do the same
/// as this one. The engine makes all its real calls, and the dry run counts and times them.
///
/// It replaces the process's accelerator for good. Only one may exist at a time.
class DryRun {
 public:
  struct Options {
    Cluster cluster;
    int ranks;
    /// fp32 matmuls run at this rate, which is that of TF32 or of autocast if the config asks.
    double fp32_flops;
  };

  explicit DryRun(const Options& options);

  at::Device device() const { return device_; }
  const Group& world() const { return world_; }
  /// Returns the totals so far.
  DryTotals totals() const;

 private:
  at::Device device_;
  Group world_;
};

}  // namespace deepshard::engine
