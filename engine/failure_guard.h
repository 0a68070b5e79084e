#pragma once

#include <deepshard/engine/environment.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/engine/phase_timers.h>

namespace deepshard::engine {

/// Runs the engine's phases. After a phase fails half-way, the gradients or the parameters are
/// neither old nor new, so the engine refuses all further work. The other ranks are notified at
/// once, in every group of the mesh and every group that was split from those.
class FailureGuard {
 public:
  FailureGuard(const Environment& environment, PhaseTimers& timers, ShardedModel& model)
      : environment_(environment), timers_(timers), model_(model) {}

  /// Runs and times `work`, with the config's CPU options.
  void run(Phase phase, const std::function<void()>& work);
  /// Does `run` for work that has changed nothing when it throws AllRanksError, so that training
  /// can continue after that error.
  void run_recoverable(Phase phase, const std::function<void()>& work);
  /// Marks the engine as failed, and tells the other ranks that this one has failed in `where`.
  void abort(const std::exception& fault, std::string_view where);

  bool has_failed() const { return failure_.has_value(); }
  /// Throws Error if the engine has failed.
  void check_not_failed() const;

  /// Records the message that the last forward pass threw, which is empty if it succeeded. The
  /// application may catch that exception and continue.
  void set_forward_fault(std::string message) { forward_fault_ = std::move(message); }
  /// The engine's destructor calls this. If a forward pass's exception is destroying the engine, it
  /// tells the other ranks. Returns whether the engine is ending normally.
  bool shut_down() const;

 private:
  const Environment& environment_;
  PhaseTimers& timers_;
  ShardedModel& model_;
  std::optional<std::string> failure_;
  std::string forward_fault_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace deepshard::engine
