#pragma once

#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/call_log.h>

#include <nlohmann/json_fwd.hpp>

namespace deepshard::comm {

/// Finds out why a group's logged NCCL calls do not finish.
///
/// Calls that differ between ranks may hang the GPUs, and a host that waits for its GPU never
/// reaches the step's comparison. So a rank whose GPU has stalled sends the group's next rank a
/// summary of its CallLog, from NCCL's watchdog thread. As long as all is well, one rank's calls
/// are a prefix of the other's. If they are not, the ranks exchange their logs to name the call.
///
/// The caller holds the ControlChannel's lock.
class CallLogProbe {
 public:
  explicit CallLogProbe(CollectiveMonitor& monitor) : monitor_(monitor) {}

  /// Fails the group if the stall is found to be a fault. `root` is the group's channel.
  void on_stall(Seconds stalled, Bootstrap& root);
  void on_message(const nlohmann::json& message);

 private:
  using Time = std::chrono::steady_clock::time_point;

  void send_summary(int rank, bool is_answer) const;
  void send_log(int rank, const CallLog::Shared& shared) const;
  void on_summary(const nlohmann::json& message, const CallLog::Shared& shared);
  void fail_if_replaced(const CallLog::Call& missed, const nlohmann::json& summary);

  CollectiveMonitor& monitor_;
  Time last_sent_;
  Time last_level_;  // when the next rank was last known to have made all of this rank's calls
  Time last_announced_;
  std::string missed_call_;  // the first one that it had not made
};

}  // namespace deepshard::comm
