#include <deepshard/comm/call_log_probe.h>
#include <deepshard/comm/monitor.h>
#include <deepshard/common/hash.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace deepshard::comm {
namespace {

constexpr Seconds kProbeInterval(0.5);
constexpr Seconds kAnswerTime(2);

uint64_t digest_of(std::span<const CallLog::Call> calls) {
  uint64_t digest = 0;
  for (const CallLog::Call& call : calls)
    digest = mix(mix(digest, call.group), std::hash<std::string>()(call.operation));
  return digest;
}

}  // namespace

void CallLogProbe::on_stall(Seconds stalled, Bootstrap& root) {
  const Time now = std::chrono::steady_clock::now();
  ControlChannel& control = *monitor_.control_;
  const int next = rank_after(control.rank(), monitor_.members_);
  if (now - last_sent_ < kProbeInterval) return;
  last_sent_ = now;
  send_summary(next, false);
  // If the next rank has made the calls, the rank before a missing one reports that.
  if (now - last_level_ < kAnswerTime) return;
  // NCCL's deadline must not come first, because it names no rank.
  const bool is_overdue = stalled > monitor_.timeout_ - 2 * kProbeInterval;
  const Stall stall{next, stalled, root.has_left((root.rank() + 1) % root.size()), is_overdue};
  const std::string waiting = fmt::format(
      "rank {} waits for it at {}", control.rank(),
      missed_call_.empty() ? "one of the calls up to " + monitor_.operation_ : missed_call_);
  const Process::Health health = control.processes_[next].health();
  const std::string cause = monitor_.explain_absence(next, stall, health == Process::Health::dead);
  if (!cause.empty() && stalled > std::min(kAnswerTime, monitor_.timeout_ / 2)) {
    monitor_.record_failure(
        {fmt::format("rank {} {}. Meanwhile {}", next, cause, waiting), control.rank(), 0});
  } else if (now - last_announced_ > stalled && stalled > kAnswerTime &&
             monitor_.announce_long_wait(next, health, stalled, waiting)) {
    last_announced_ = now;
  }
}

void CallLogProbe::on_message(const nlohmann::json& message) {
  const int sender = message["sender"];
  const CallLog::Shared shared = monitor_.call_log_->shared_with(sender);
  if (message["comparisons"] != shared.comparisons) return;  // one of the two is comparing
  if (!message.contains("log")) return on_summary(message, shared);
  std::vector<CallLog::Call> theirs;
  for (const nlohmann::json& call : message["log"]) theirs.push_back({call[0], call[1]});
  const int rank = monitor_.control_->rank();
  monitor_.record_failure(
      {describe_difference({rank, sender}, {shared.calls, theirs}), std::min(rank, sender), 0});
}

void CallLogProbe::on_summary(const nlohmann::json& message, const CallLog::Shared& shared) {
  const int sender = message["sender"];
  const size_t count = message["calls"];
  const bool is_behind = count < shared.calls.size();
  if (count <= shared.calls.size() &&
      digest_of(std::span(shared.calls).first(count)) != message["digest"].get<uint64_t>())
    return send_log(sender, shared);
  if (!message["is_answer"]) return send_summary(sender, true);
  missed_call_ = is_behind ? shared.calls[count].operation : "";
  if (is_behind) return fail_if_replaced(shared.calls[count], message);
  last_level_ = std::chrono::steady_clock::now();
}

/// The sender of the summary has not made `missed`. It may merely be slow, unless it has made a
/// call that this rank did not make before `missed`.
void CallLogProbe::fail_if_replaced(const CallLog::Call& missed, const nlohmann::json& summary) {
  const ControlChannel& control = *monitor_.control_;
  const auto fail_both = [&](CollectiveMonitor& other, const std::string& instead) {
    const CollectiveMonitor::FailureReport report{
        with_advice(
            fmt::format("the ranks wait for each other: rank {0} waits for rank {1} at {2}; "
                        "rank {1} waits for rank {0} at {3}",
                        control.rank(), summary["sender"].get<int>(), missed.operation, instead)),
        control.rank(), 0};
    monitor_.record_failure(report);
    other.record_failure(report);
  };
  for (const nlohmann::json& call : summary["other_logs"]) {
    const auto group = control.monitors_.find(call[0]);
    if (group != control.monitors_.end() && group->second->logged_ < call[1].get<int64_t>())
      return fail_both(*group->second, call[2]);
  }
  if (!summary.contains("waits_in")) return;
  const nlohmann::json& call = summary["waits_in"];
  const auto group = control.monitors_.find(call[0]);
  if (group == control.monitors_.end()) return;
  const std::deque<int64_t>& serials = group->second->serials_;
  const int64_t place = call[1].get<int64_t>() - group->second->ended_ - 1;
  if (place >= std::ssize(serials) || (place >= 0 && serials[place] > missed.serial))
    fail_both(*group->second, call[2]);
}

void CallLogProbe::send_summary(int rank, bool is_answer) const {
  const ControlChannel& control = *monitor_.control_;
  const CallLog& log = *monitor_.call_log_;
  const CallLog::Shared shared = log.shared_with(rank);
  nlohmann::json message{{"sender", control.rank()},     {"comparisons", shared.comparisons},
                         {"calls", shared.calls.size()}, {"digest", digest_of(shared.calls)},
                         {"is_answer", is_answer},       {"other_logs", nlohmann::json::array()}};
  for (const auto& [id, other] : control.monitors_) {
    if (!std::ranges::binary_search(other->members_, rank)) continue;
    // A second engine has a log of its own.
    if (other->logged_ > 0 && other->call_log_ != monitor_.call_log_)
      message["other_logs"].push_back({id, other->logged_, other->last_logged_});
    if (other->is_comparing_ && other->awaited_ >= 0 &&
        (other->call_log_ == monitor_.call_log_ || log.is_used_by(other->blocked_)))
      message["waits_in"] = {id, other->ended_ + 1, other->operation_};
  }
  monitor_.post(rank, std::move(message));
}

void CallLogProbe::send_log(int rank, const CallLog::Shared& shared) const {
  nlohmann::json message{{"sender", monitor_.control_->rank()},
                         {"comparisons", shared.comparisons}};
  for (const CallLog::Call& call : shared.calls)
    message["log"].push_back({call.group, call.operation});
  monitor_.post(rank, std::move(message));
}

}  // namespace deepshard::comm
