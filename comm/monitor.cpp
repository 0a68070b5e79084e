#include <deepshard/comm/failure.h>
#include <deepshard/comm/monitor.h>
#include <deepshard/comm/transport/bruck.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>

namespace deepshard::comm {
namespace {

using ControlMessage = nlohmann::json;

constexpr Seconds kFirstProbe(0.5);
constexpr Seconds kLongWait(60);
constexpr Seconds kLongStop(2);
constexpr Seconds kReportGracePeriod(0.5);
constexpr Seconds kDeviceStall(1);
constexpr Seconds kDevicePollInterval(0.2);
constexpr size_t kLongestReason = 2000;
constexpr const char* kSameCalls = "all ranks must make the same calls in the same order";

std::function<void(const std::string&)>& long_wait_listener() {
  static auto* const listener = new std::function<void(const std::string&)>;
  return *listener;
}

struct MismatchAdvice {
  std::mutex mutex;
  std::map<std::string, std::string> by_prefix;
};

MismatchAdvice& mismatch_advice() {
  static auto* const advice = new MismatchAdvice;
  return *advice;
}

/// Uses MessagePack rather than JSON text, because names need not be UTF-8.
std::string serialize(const ControlMessage& message) {
  std::string bytes;
  ControlMessage::to_msgpack(message, bytes);
  return bytes;
}

std::string ranks_are(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 8;
  if (ranks.size() == 1) return fmt::format("rank {} is", ranks.front());
  return fmt::format(
      "ranks {}{} are", fmt::join(std::span(ranks).first(std::min(ranks.size(), kMostNamed)), ", "),
      ranks.size() > kMostNamed ? fmt::format(" and {} more", ranks.size() - kMostNamed) : "");
}

std::string explain_timeout(const Process& process) {
  if (process.health() == Process::Health::stopped) return "a signal has stopped it";
  return fmt::format(
      "{}it is frozen, or busy elsewhere (raise deepshard.timeout_seconds if that is expected)",
      process.pid_space == Process::self().pid_space
          ? ""
          : "the network no longer reaches its host, or ");
}

}  // namespace

std::string with_advice(const std::string& calls) {
  const std::scoped_lock lock(mismatch_advice().mutex);
  for (const auto& [prefix, advice] : mismatch_advice().by_prefix) {
    if (calls.find(" at " + prefix) != std::string::npos)
      return fmt::format("{}; {}. {}", calls, kSameCalls, advice);
  }
  return fmt::format("{}; {}", calls, kSameCalls);
}

int rank_after(int rank, const std::vector<int>& members) {
  const auto next = std::ranges::upper_bound(members, rank);
  return next != members.end() ? *next : members.front();
}

void advise_on_mismatch(const std::string& prefix, const std::string& advice) {
  const std::scoped_lock lock(mismatch_advice().mutex);
  mismatch_advice().by_prefix[prefix] = advice;
}

void set_long_wait_listener(std::function<void(const std::string&)> listener) {
  long_wait_listener() = std::move(listener);
}

ControlChannel::ControlChannel(std::unique_ptr<Bootstrap> channel)
    : channel_(std::move(channel)), processes_(channel_->size(), Process::self()) {
  const Process self = processes_.front();
  const auto all = channel_->exchange({reinterpret_cast<const std::byte*>(&self), 0, sizeof self});
  for (int peer = 0; peer < channel_->size(); ++peer) {
    if (peer != rank()) std::memcpy(&processes_[peer], all[peer], sizeof self);
  }
}

void ControlChannel::read_messages() {
  last_read_ = std::chrono::steady_clock::now();
  while (const std::optional<std::string> bytes = channel_->collect()) {
    const ControlMessage message = ControlMessage::from_msgpack(*bytes);
    const auto found = monitors_.find(message["group"]);
    if (found == monitors_.end()) continue;
    CollectiveMonitor& monitor = *found->second;
    if (message.contains("verdict")) {
      const CollectiveMonitor::FailureReport received{message["verdict"], message["reporter"],
                                                      message["call"]};
      if (received.last_good_call < monitor.failure_report_.last_good_call)
        monitor.failure_report_ = received;
      continue;
    }
    if (message.contains("comparisons")) {
      if (monitor.call_log_) monitor.call_log_probe_.on_message(message);
      continue;
    }
    std::vector<CollectiveMonitor::Hop> path;
    for (const ControlMessage& hop : message["path"])
      path.push_back({hop[0], hop[1], hop[2], hop[3], hop[4]});
    if (message["probe"]) {
      monitor.on_probe(std::move(path));
    } else if (path.front().call == monitor.ended_ + 1) {
      monitor.probe_path_ = path.size() > monitor.probe_path_.size() ? path : monitor.probe_path_;
    }
  }
}

CollectiveMonitor::CollectiveMonitor(std::shared_ptr<ControlChannel> control, uint64_t id,
                                     std::vector<int> members, Seconds timeout)
    : control_(std::move(control)), id_(id), members_(std::move(members)), timeout_(timeout) {
  const std::scoped_lock lock(control_->mutex_);
  control_->monitors_[id_] = this;
}

CollectiveMonitor::~CollectiveMonitor() {
  const std::scoped_lock lock(control_->mutex_);
  control_->monitors_.erase(id_);
}

void CollectiveMonitor::set_call_log(std::shared_ptr<CallLog> log) {
  const std::scoped_lock lock(control_->mutex_);
  call_log_ = std::move(log);
}

CollectiveMonitor::Blocked::Blocked(CollectiveMonitor* monitor) : monitor_(monitor) {
  if (monitor_ == nullptr) return;
  const std::scoped_lock lock(monitor_->control_->mutex_);
  monitor_->blocked_ = std::this_thread::get_id();
}

CollectiveMonitor::Blocked::~Blocked() {
  if (monitor_ == nullptr) return;
  const std::scoped_lock lock(monitor_->control_->mutex_);
  monitor_->blocked_ = {};
}

void CollectiveMonitor::issue() {
  const std::scoped_lock lock(control_->mutex_);
  ++issued_;
  serials_.push_back(++control_->serial_);
  issuer_ = std::this_thread::get_id();
  // A rank that is always the last never waits, and its control messages would pile up.
  if (std::chrono::steady_clock::now() - control_->last_read_ > std::chrono::seconds(1))
    control_->read_messages();
}

bool CollectiveMonitor::log(const std::string& operation, const std::string& name) {
  const std::scoped_lock lock(control_->mutex_);
  if (!call_log_->add({id_, operation, ++control_->serial_}, name, members_)) return false;
  ++logged_;
  last_logged_ = operation;
  return true;
}

void CollectiveMonitor::begin(const std::string& operation) {
  const std::scoped_lock lock(control_->mutex_);
  throw_if_failed();
  operation_ = operation;
  next_probe_ = std::min(kFirstProbe, timeout_ / 4);
  probe_path_.clear();
  seen_dead_ = announced_ = false;
  is_comparing_ = true;
}

void CollectiveMonitor::agree() {
  const std::scoped_lock lock(control_->mutex_);
  is_comparing_ = false;
}

void CollectiveMonitor::end() {
  const std::scoped_lock lock(control_->mutex_);
  ++ended_;
  serials_.pop_front();
  awaited_ = -1;
}

void CollectiveMonitor::on_stall(const Stall& stall) {
  const std::scoped_lock lock(control_->mutex_);
  if (std::exchange(awaited_, members_[stall.peer]) != members_[stall.peer]) probe_path_.clear();
  if (may_use_control_channel()) control_->read_messages();
  throw_if_failed();
  if (blocked_ != std::thread::id() && stall.waited >= next_probe_ && may_use_control_channel()) {
    send(awaited_, id_, {hop()}, true);
    probe_path_.clear();
    next_probe_ = stall.waited + std::min({stall.waited, timeout_ / 4, kLongWait / 4});
    if (next_probe_ > timeout_ * 0.8) next_probe_ = Seconds::max();  // its answers need time
  }

  using enum Process::Health;
  const std::vector<Hop> path =
      probe_path_.empty() || stall.left ? std::vector{hop()} : probe_path_;
  const int missing = path.back().awaited;
  const auto health =
      stall.waited < Seconds(0.1) ? unknown : control_->processes_[missing].health();
  // The rank may have done its part just before it ended, so the channel checks once more.
  const bool has_died = std::exchange(seen_dead_, health == dead) && health == dead;
  const int reporter = first_rank_besides(missing);
  if (const std::string cause = explain_absence(missing, stall, has_died); !cause.empty()) {
    record_failure({fmt::format("rank {} {}. Meanwhile {}", missing, cause, describe_path(path)),
                    reporter, ended_});
    throw_failure_report();
  }
  if (reporter == control_->rank() && !announced_)
    announced_ = announce_long_wait(missing, health, stall.waited, describe_path(path));
}

void CollectiveMonitor::poll_failures() {
  const std::scoped_lock lock(control_->mutex_);
  if (may_use_control_channel()) control_->read_messages();
  throw_if_failed();
}

void CollectiveMonitor::on_probe(std::vector<Hop> path) {
  // In a large group, the ranks pass their calls on to each other, so the sender may wait for a
  // rank that has made the call, and itself waits for one that has not.
  const bool relays = is_comparing_ && ended_ + 1 == path.back().call && awaited_ >= 0 &&
                      std::ssize(members_) > kMostRanksForAllPairs;
  if (issued_ >= path.back().call && !relays) return;
  const auto stuck = std::ranges::find_if(control_->monitors_, [&](const auto& entry) {
    return relays ? entry.second == this
                  : entry.second->blocked_ == issuer_ && entry.second->awaited_ >= 0;
  });
  if (stuck == control_->monitors_.end()) return;
  CollectiveMonitor& waiting = *stuck->second;
  const Hop mine = waiting.hop();
  const auto first = std::ranges::find_if(path, [&](const Hop& seen) {
    return seen.rank == mine.rank && seen.group == mine.group && seen.call == mine.call;
  });
  if (first == path.end()) {
    path.push_back(mine);
    send(mine.awaited, mine.group, path, true);
    send(path.front().rank, path.front().group, path, false);
    return;
  }
  path.erase(path.begin(), first);
  if (std::ranges::all_of(path, [&](const Hop& each) { return each.group == mine.group; })) return;
  std::ranges::rotate(path, std::ranges::min_element(path, {}, &Hop::rank));
  waiting.record_failure({with_advice("the ranks wait for each other: " + describe_path(path)),
                          path.front().rank, waiting.ended_});
}

void CollectiveMonitor::fail_on_mismatch(const std::vector<std::string>& operations) {
  constexpr size_t kMostKinds = 4;
  const std::scoped_lock lock(control_->mutex_);
  std::vector<std::string> seen;
  std::vector<std::string> clauses;
  for (const std::string& operation : operations) {
    if (std::ranges::count(seen, operation) > 0 || seen.size() == kMostKinds) continue;
    seen.push_back(operation);
    std::vector<int> ranks;
    for (size_t i = 0; i < operations.size(); ++i) {
      if (operations[i] == operation) ranks.push_back(members_[i]);
    }
    clauses.push_back(fmt::format("{} at {}", ranks_are(ranks), operation));
  }
  record_failure({with_advice(fmt::format("the ranks differ in call {} of their group: {}",
                                          ended_ + 1, fmt::join(clauses, ", but "))),
                  members_.front(), ended_});
  throw_failure_report();
}

void CollectiveMonitor::await_failure_report() {
  const auto deadline = std::chrono::steady_clock::now() + kReportGracePeriod;
  while (std::chrono::steady_clock::now() < deadline) {
    poll_failures();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void CollectiveMonitor::fail_with(const std::string& cause) {
  const std::scoped_lock lock(control_->mutex_);
  record_failure({fmt::format("rank {} failed at {}: {}", control_->rank(), operation_, cause),
                  control_->rank(), ended_});
  throw_failure_report();
}

void CollectiveMonitor::fail_on_all_ranks(const std::string& message) {
  const std::scoped_lock lock(control_->mutex_);
  record_failure({message, members_.front(), ended_});
  throw_failure_report();
}

void CollectiveMonitor::watch_device(Seconds stalled, Bootstrap& root) {
  if (stalled < std::min(kDeviceStall, timeout_ / 4)) return;
  const std::scoped_lock lock(control_->mutex_);
  // A log is opened only if other threads may use the control channel.
  if (!call_log_ || !call_log_->has_been_open()) return;
  if (std::chrono::steady_clock::now() - control_->last_read_ > kDevicePollInterval)
    control_->read_messages();
  call_log_probe_.on_stall(stalled, root);
  if (!failure_report_.message.empty()) throw_failure_report();
}

void CollectiveMonitor::abort(const std::string& reason) {
  const std::scoped_lock lock(control_->mutex_);
  blocked_ = std::this_thread::get_id();  // the caller may always use the control channel
  record_failure({reason, -1, issued_});
  blocked_ = {};
}

/// The application's MPI calls must not overlap with those of a group's thread.
bool CollectiveMonitor::may_use_control_channel() const {
  return control_->supports_async() || blocked_ == std::this_thread::get_id() ||
         (blocked_ != std::thread::id() && control_->channel_->allows_threads());
}

void CollectiveMonitor::send(int rank, uint64_t group, const std::vector<Hop>& path,
                             bool is_probe) const {
  ControlMessage message{{"group", group}, {"probe", is_probe}};
  for (const Hop& h : path)
    message["path"].push_back({h.rank, h.group, h.call, h.operation, h.awaited});
  control_->channel_->post(rank, serialize(message));
}

void CollectiveMonitor::post(int rank, nlohmann::json message) const {
  message["group"] = id_;
  control_->channel_->post(rank, serialize(message));
}

/// Returns why a rank is missing, or nothing if it may still come.
std::string CollectiveMonitor::explain_absence(int missing, const Stall& stall,
                                               bool has_died) const {
  if (stall.left) return "has left the group; it failed, or ran out of batches first";
  if (has_died)
    return "has died; if it printed no error, it was killed, as happens when memory runs out";
  if (!stall.overdue) return {};
  return fmt::format("did not take part within {:g} s; {}", timeout_.count(),
                     explain_timeout(control_->processes_[missing]));
}

/// Tells the process's listener of the wait, if that has been long enough. Returns whether it has.
bool CollectiveMonitor::announce_long_wait(int missing, Process::Health health, Seconds waited,
                                           const std::string& waiting) const {
  const bool is_stopped = health == Process::Health::stopped;
  if (waited <= (is_stopped ? kLongStop : kLongWait) || !long_wait_listener()) return false;
  long_wait_listener()(fmt::format(
      "rank {} {}, and the job will end if it is missing for {:g} s: {}", missing,
      is_stopped ? "has been stopped by a signal" : "is late", timeout_.count(), waiting));
  return true;
}

void CollectiveMonitor::record_failure(const FailureReport& failure_report) {
  if (failure_report_.last_good_call <= failure_report.last_good_call) return;
  failure_report_ = failure_report;
  if (!may_use_control_channel()) return;
  const std::string message =
      serialize({{"group", id_},
                 {"verdict", failure_report.message.substr(0, kLongestReason)},
                 {"reporter", failure_report.reporter},
                 {"call", failure_report.last_good_call}});
  for (const int member : members_) {
    if (member != control_->rank()) control_->channel_->post(member, message);
  }
}

void CollectiveMonitor::throw_if_failed() const {
  if (failure_report_.last_good_call <= ended_) throw_failure_report();
}

void CollectiveMonitor::throw_failure_report() const {
  throw GroupError(failure_report_.message, failure_report_.reporter != control_->rank());
}

int CollectiveMonitor::first_rank_besides(int missing) const {
  return members_[members_[0] == missing ? 1 : 0];
}

std::string CollectiveMonitor::describe_path(const std::vector<Hop>& path) {
  std::vector<std::string> clauses;
  clauses.reserve(path.size());
  for (const Hop& h : path) {
    clauses.push_back(fmt::format("rank {} waits for rank {} at {}, call {} of their group", h.rank,
                                  h.awaited, h.operation, h.call));
  }
  return fmt::format("{}", fmt::join(clauses, "; "));
}

}  // namespace deepshard::comm
