#pragma once

#include <deepshard/comm/group.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace deepshard::comm {

/// Records the NCCL calls of one mesh that the ranks have not compared before launching them.
/// Comparing a call makes the host wait for the other ranks, so a call that repeats the previous
/// step's is only logged, and the ranks compare a digest of the log before the optimizer step. A
/// rank that departs from the previous step compares its call first, so NCCL never pairs calls of
/// different names. Any thread may use the log. Ranks are numbered as in the ControlChannel.
class CallLog {
 public:
  struct Call {
    uint64_t group;
    std::string operation;
    int64_t serial = 0;  ///< its place among this rank's calls, logged or not

    bool operator==(const Call& other) const {
      return group == other.group && operation == other.operation;
    }
  };

  /// While a scope lives, the mesh's NCCL calls go to the log.
  class Scope {
   public:
    /// `log` may be null.
    explicit Scope(CallLog* log);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    CallLog* log_;
  };

  bool is_open() const { return scopes_ > 0; }
  bool has_been_open() const { return has_been_open_; }
  /// Whether that thread has made the mesh's calls, unlike one that writes a checkpoint.
  bool is_used_by(std::thread::id thread) const;

  /// Logs the call if the group's calls so far have had the names that they had in the previous
  /// step. Otherwise it returns false, and the ranks must compare the call. A `name` leaves out the
  /// sizes, which may change with the batch.
  bool add(const Call& call, const std::string& name, const std::vector<int>& members);
  /// Returns how many of the group's calls have been logged since the last comparison.
  size_t logged_calls(uint64_t group) const;

  /// Collective over the mesh's `world`. Throws GroupError, which names the first call that
  /// differs, unless all ranks of each group have logged the same calls since the last comparison.
  void compare(const Group& world, const std::string& label);

  struct Shared {
    int64_t comparisons;      ///< the calls of two ranks line up only if this is the same
    std::vector<Call> calls;  ///< of the last steps, as far back as a GPU may lag
  };
  /// Returns the calls of the groups that this rank shares with `rank`, in their order.
  Shared shared_with(int rank) const;

 private:
  struct OfGroup {
    std::vector<int> members;
    std::vector<size_t> previous_names{};  // as hashes
    std::vector<size_t> names{};           // since the last comparison, as are the next two
    size_t calls = 0;                      // those that were logged
    uint64_t digest = 0;
  };

  [[noreturn]] void fail_on_difference(const Group& world, uint64_t group,
                                       std::array<int, 2> ranks) const;

  std::atomic<int> scopes_ = 0;
  std::atomic<bool> has_been_open_ = false;
  mutable std::mutex mutex_;
  std::set<std::thread::id> threads_;
  std::map<uint64_t, OfGroup> groups_;
  std::deque<std::vector<Call>> steps_{1};  // the last has not been compared
  int64_t comparisons_ = 0;
};

/// Describes where the calls of two ranks first differ.
std::string describe_difference(std::array<int, 2> ranks,
                                const std::array<std::vector<CallLog::Call>, 2>& calls);

}  // namespace deepshard::comm
