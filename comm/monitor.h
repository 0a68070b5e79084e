#pragma once

#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/call_log_probe.h>
#include <deepshard/comm/process.h>

#include <deque>
#include <map>
#include <mutex>
#include <thread>

// Deadlock detection: ranks that wait for each other in different groups would wait until the
// deadline. So a blocked thread sends a probe to the rank that it waits for. If that rank has not
// made the call, and the thread that would make it is blocked too, it forwards the probe. A probe
// that comes back has gone round a deadlock. This needs no extra thread, because ranks read their
// control messages while they wait.
namespace deepshard::comm {

/// Appends advice to a text that lists the calls that the ranks are in.
std::string with_advice(const std::string& calls);

/// Returns the rank that follows `rank` among a group's `members`, or after the last one the first.
int rank_after(int rank, const std::vector<int>& members);

/// Carries control messages (probes and failure reports) for all groups that descend from one
/// communicator. Ranks are numbered as in that communicator.
class ControlChannel {
 public:
  /// Collective. Exchanges the ranks' process ids over `channel`.
  explicit ControlChannel(std::unique_ptr<Bootstrap> channel);

  int rank() const { return channel_->rank(); }
  bool supports_async() const { return channel_->supports_async(); }
  /// Returns a new group id, which is the same on all ranks.
  uint64_t next_id() { return ++ids_; }

 private:
  friend class CallLogProbe;
  friend class CollectiveMonitor;

  void read_messages();

  std::unique_ptr<Bootstrap> channel_;
  std::vector<Process> processes_;
  uint64_t ids_ = 0;
  std::mutex mutex_;  // guards the monitors' members too
  std::map<uint64_t, CollectiveMonitor*> monitors_;
  int64_t serial_ = 0;  // counts the calls of all groups
  std::chrono::steady_clock::time_point last_read_;
};

/// Tracks one group's calls on this rank, and explains why a call cannot finish.
class CollectiveMonitor {
 public:
  CollectiveMonitor(std::shared_ptr<ControlChannel> control, uint64_t id, std::vector<int> members,
                    Seconds timeout);
  ~CollectiveMonitor();
  CollectiveMonitor(const CollectiveMonitor&) = delete;
  CollectiveMonitor& operator=(const CollectiveMonitor&) = delete;

  const std::shared_ptr<ControlChannel>& control() const { return control_; }
  uint64_t id() const { return id_; }
  const std::vector<int>& members() const { return members_; }
  /// A group has a call log only if it belongs to a mesh. Set it before the group's first call.
  const std::shared_ptr<CallLog>& call_log() const { return call_log_; }
  void set_call_log(std::shared_ptr<CallLog> log);

  /// While this guard lives, the thread counts as blocked until the group's running call ends.
  class Blocked {
   public:
    /// `monitor` may be null.
    explicit Blocked(CollectiveMonitor* monitor);
    ~Blocked();
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;

   private:
    CollectiveMonitor* monitor_;
  };

  /// Counts a new call that the ranks will compare. It runs on the caller's thread.
  void issue();
  /// Adds a new call to the call log instead. Returns false if it must be compared after all.
  bool log(const std::string& operation, const std::string& name);
  /// The methods from `begin` to `end` run on the thread that does the work. All but `agree` and
  /// `end` throw GroupError if the group has failed.
  void begin(const std::string& operation);
  void on_stall(const Stall& stall);
  /// Checks for failure reports, during a wait that is not for any particular rank.
  void poll_failures();
  /// Fails the group because its ranks made different calls. `operations` is indexed by rank.
  [[noreturn]] void fail_on_mismatch(const std::vector<std::string>& operations);
  /// Notes that the ranks have compared the running call, or will not.
  void agree();
  /// Waits briefly for another rank's failure report, and throws it if one arrives.
  void await_failure_report();
  [[noreturn]] void fail_with(const std::string& cause);
  void end();

  /// Fails the group for a cause that all its ranks have found.
  [[noreturn]] void fail_on_all_ranks(const std::string& message);
  /// NCCL's watchdog calls this, with the time for which the GPU has not finished a call of the
  /// group. Throws GroupError if that work should be aborted. `root` is the group's channel.
  void watch_device(Seconds stalled, Bootstrap& root);

  /// Declares that this rank will make no more calls. The other ranks fail with `reason` in their
  /// next call.
  void abort(const std::string& reason);

 private:
  friend class CallLogProbe;
  friend class ControlChannel;
  /// One step of a probe's path: `rank` waits for `awaited` in a call of `group`.
  struct Hop {
    int rank;
    uint64_t group;
    int64_t call;
    std::string operation;
    int awaited;
  };
  struct FailureReport {
    std::string message;
    int reporter;
    int64_t last_good_call;
  };

  Hop hop() const { return {control_->rank(), id_, ended_ + 1, operation_, awaited_}; }
  bool may_use_control_channel() const;
  void on_probe(std::vector<Hop> path);
  void send(int rank, uint64_t group, const std::vector<Hop>& path, bool is_probe) const;
  void post(int rank, nlohmann::json message) const;
  std::string explain_absence(int missing, const Stall& stall, bool has_died) const;
  bool announce_long_wait(int missing, Process::Health health, Seconds waited,
                          const std::string& waiting) const;
  void record_failure(const FailureReport& failure_report);
  void throw_if_failed() const;
  [[noreturn]] void throw_failure_report() const;
  int first_rank_besides(int missing) const;
  static std::string describe_path(const std::vector<Hop>& path);

  std::shared_ptr<ControlChannel> control_;
  uint64_t id_;
  std::vector<int> members_;
  Seconds timeout_;
  std::thread::id issuer_ = std::this_thread::get_id();
  std::thread::id blocked_;
  int64_t issued_ = 0;
  int64_t ended_ = 0;
  std::deque<int64_t> serials_;  // of the calls that have been issued, and have not ended
  int64_t logged_ = 0;
  std::string last_logged_;
  FailureReport failure_report_{{}, -1, INT64_MAX};
  std::shared_ptr<CallLog> call_log_;
  CallLogProbe call_log_probe_{*this};
  // These describe the running call.
  bool is_comparing_ = false;
  std::string operation_;
  int awaited_ = -1;
  std::vector<Hop> probe_path_;  // how far a probe has come
  Seconds next_probe_{};
  bool seen_dead_ = false;
  bool announced_ = false;
};

}  // namespace deepshard::comm
