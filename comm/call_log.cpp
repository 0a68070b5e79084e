#include <ATen/ops/from_blob.h>
#include <deepshard/comm/call_log.h>
#include <deepshard/comm/monitor.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <sstream>

namespace deepshard::comm {
namespace {

// This bounds the log of a program that runs passes, but takes no step.
constexpr size_t kMostLoggedCalls = 1 << 16;
constexpr int64_t kFullyComparedSteps = 2;
// The host runs less than two steps ahead of its GPU.
constexpr size_t kLoggedSteps = 3;

/// What a rank claims of one of its groups. The group's next rank must claim the same.
struct GroupDigest {
  uint64_t group;
  uint64_t digest;
  int64_t next_rank;  // in the world
};

std::string broadcast_text(const Group& world, std::string text, int root) {
  const CollectiveOptions call{"the calls that differ"};
  int64_t length = std::ssize(text);
  world.broadcast(at::from_blob(&length, {1}, at::kLong), root, call);
  text.resize(length);
  world.broadcast(at::from_blob(text.data(), {length}, at::kByte), root, call);
  return text;
}

}  // namespace

CallLog::Scope::Scope(CallLog* log) : log_(log) {
  if (log_ == nullptr) return;
  const std::scoped_lock lock(log_->mutex_);
  log_->threads_.insert(std::this_thread::get_id());
  log_->has_been_open_ = true;
  ++log_->scopes_;
}

CallLog::Scope::~Scope() {
  if (log_ != nullptr) --log_->scopes_;
}

bool CallLog::is_used_by(std::thread::id thread) const {
  const std::scoped_lock lock(mutex_);
  return threads_.contains(thread);
}

bool CallLog::add(const Call& call, const std::string& name, const std::vector<int>& members) {
  const std::scoped_lock lock(mutex_);
  OfGroup& record = groups_[call.group];
  const size_t place = record.names.size();
  if (place == kMostLoggedCalls) return false;
  record.names.push_back(std::hash<std::string>()(name));
  const bool repeats = place == record.calls && place < record.previous_names.size() &&
                       record.previous_names[place] == record.names.back();
  if (!repeats || comparisons_ < kFullyComparedSteps) return false;
  if (record.members.empty()) record.members = members;
  ++record.calls;
  record.digest = mix(record.digest, std::hash<std::string>()(call.operation));
  steps_.back().push_back(call);
  threads_.insert(std::this_thread::get_id());
  return true;
}

size_t CallLog::logged_calls(uint64_t group) const {
  const std::scoped_lock lock(mutex_);
  const auto found = groups_.find(group);
  return found != groups_.end() ? found->second.calls : 0;
}

void CallLog::compare(const Group& world, const std::string& label) {
  const std::vector<int>& everyone = monitor_of(world)->members();
  std::vector<GroupDigest> mine;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [group, record] : groups_) {
      if (record.calls == 0) continue;
      const int next = rank_after(everyone[world.rank()], record.members);
      mine.push_back(
          {group, record.digest, std::ranges::lower_bound(everyone, next) - everyone.begin()});
    }
  }
  std::vector<std::vector<GroupDigest>> all;
  for (const std::string& bytes : gather_text(
           world, {reinterpret_cast<char*>(mine.data()), std::span(mine).size_bytes()}, label)) {
    bytes.copy(reinterpret_cast<char*>(all.emplace_back(bytes.size() / sizeof(GroupDigest)).data()),
               bytes.size());
  }
  for (int rank = 0; rank < world.size(); ++rank) {
    for (const GroupDigest& claim : all[rank]) {
      const auto agrees = [&](const GroupDigest& other) {
        return other.group == claim.group && other.digest == claim.digest;
      };
      if (std::ranges::none_of(all[claim.next_rank], agrees))
        fail_on_difference(world, claim.group, {rank, static_cast<int>(claim.next_rank)});
    }
  }
  const std::scoped_lock lock(mutex_);
  for (auto& [group, record] : groups_) {
    if (!record.names.empty()) record = {std::move(record.members), std::move(record.names)};
  }
  steps_.emplace_back();
  if (steps_.size() > kLoggedSteps) steps_.pop_front();
  ++comparisons_;
}

void CallLog::fail_on_difference(const Group& world, uint64_t group,
                                 std::array<int, 2> ranks) const {
  std::string joined;
  {
    const std::scoped_lock lock(mutex_);
    for (const Call& call : steps_.back()) {
      if (call.group == group) joined += call.operation + '\0';
    }
  }
  CollectiveMonitor& monitor = *monitor_of(world);
  std::array<std::vector<Call>, 2> calls;
  for (const size_t i : {0, 1}) {
    std::istringstream list(broadcast_text(world, joined, ranks[i]));
    for (std::string operation; std::getline(list, operation, '\0');)
      calls[i].push_back({group, operation});
    ranks[i] = monitor.members()[ranks[i]];
  }
  monitor.fail_on_all_ranks(describe_difference(ranks, calls));
}

CallLog::Shared CallLog::shared_with(int rank) const {
  const std::scoped_lock lock(mutex_);
  Shared shared{comparisons_, {}};
  for (const std::vector<Call>& step : steps_) {
    std::ranges::copy_if(step, std::back_inserter(shared.calls), [&](const Call& call) {
      return std::ranges::binary_search(groups_.at(call.group).members, rank);
    });
  }
  return shared;
}

std::string describe_difference(std::array<int, 2> ranks,
                                const std::array<std::vector<CallLog::Call>, 2>& calls) {
  const size_t at = std::ranges::mismatch(calls[0], calls[1]).in1 - calls[0].begin();
  std::array<std::string, 2> operations;
  for (const size_t i : {0, 1})
    operations[i] = at < calls[i].size() ? calls[i][at].operation : "the end of the step";
  const size_t first = ranks[0] < ranks[1] ? 0 : 1;
  return with_advice(
      fmt::format("the ranks differ in a call: rank {} is at {}, but rank {} is at {}{}",
                  ranks[first], operations[first], ranks[1 - first], operations[1 - first],
                  operations[0] == operations[1] ? " in another group" : ""));
}

}  // namespace deepshard::comm
