#pragma once

#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/process.h>

#include <map>
#include <mutex>
#include <thread>

// Ranks that wait for each other in different groups would wait until the deadline. So a blocked
// thread sends a probe to the rank that it waits for. If that rank has not made the call, and the
// thread that would make it is blocked too, it passes the probe on. One that comes back has gone
// round a deadlock. No thread exists for this: ranks read their letters while they wait.
namespace deepshard::comm {

class CollectiveMonitor;

/// What all groups that descend from one communicator share. Ranks are that communicator's.
class ControlChannel {
 public:
  /// Collective.
  explicit ControlChannel(std::unique_ptr<Bootstrap> mail);

  int rank() const { return mail_->rank(); }
  bool supports_async() const { return mail_->supports_async(); }
  /// The same on all ranks.
  uint64_t next_id() { return ++ids_; }

 private:
  friend class CollectiveMonitor;

  void read_messages();

  std::unique_ptr<Bootstrap> mail_;
  std::vector<Process> processes_;
  uint64_t ids_ = 0;
  std::mutex mutex_;  // guards the watches' members too
  std::map<uint64_t, CollectiveMonitor*> monitors_;
  std::chrono::steady_clock::time_point last_read_;
};

/// Follows one group's calls on this rank, and explains why one cannot end.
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

  /// While one lives, this thread can do nothing until the group's running call ends.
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

  /// On the caller's thread.
  void issue();
  /// These run on the thread that does the work, and throw GroupError.
  void begin(const std::string& operation);
  void on_stall(const Stall& stall);
  /// During a wait that is for no rank in particular.
  void listen();
  /// `operations` are by rank.
  [[noreturn]] void refuse_mismatch(const std::vector<std::string>& operations);
  /// Gives another rank's news of a fault a moment to arrive, and throws it if it does.
  void await_explanation();
  [[noreturn]] void fail_with(const std::string& cause);
  void end();

  /// This rank will make no more calls, and the others are to fail with `reason` in their next.
  void abort(const std::string& reason);

 private:
  friend class ControlChannel;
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
  bool may_use_mail() const;
  void on_probe(std::vector<Hop> path);
  void send(int rank, uint64_t group, const std::vector<Hop>& path, bool is_probe) const;
  void conclude(const FailureReport& failure_report);
  void throw_if_failed() const;
  [[noreturn]] void throw_failure_report() const;
  int first_rank_besides(int missing) const;
  static std::string tell(const std::vector<Hop>& path);

  std::shared_ptr<ControlChannel> control_;
  uint64_t id_;
  std::vector<int> members_;
  Seconds timeout_;
  std::thread::id issuer_ = std::this_thread::get_id();
  std::thread::id blocked_;
  int64_t issued_ = 0;
  int64_t ended_ = 0;
  FailureReport failure_report_{{}, -1, INT64_MAX};
  // Of the running call.
  std::string operation_;
  int awaited_ = -1;
  std::vector<Hop> trail_;  // how far a probe has come
  Seconds next_probe_{};
  bool seen_dead_ = false;
  bool announced_ = false;
};

}  // namespace deepshard::comm
