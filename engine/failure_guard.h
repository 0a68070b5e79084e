#pragma once

#include <deepshard/engine/environment.h>
#include <deepshard/engine/phase_timers.h>
#include <deepshard/zero/grads/grad_guard.h>

namespace deepshard::engine {

/// Runs the engine's phases. After a failure half-way, the gradients or the parameters are neither
/// old nor new, so the engine refuses all further work. The other ranks learn of it at once, in
/// every group of the mesh and every group that was split from those.
class FailureGuard {
 public:
  FailureGuard(const Environment& environment, PhaseTimers& timers, zero::GradGuard& grad_guard)
      : environment_(environment), timers_(timers), grad_guard_(grad_guard) {}

  /// Runs and times `work`, with the config's CPU options.
  void run(Phase phase, const std::function<void()>& work);
  /// For work that has changed nothing when it throws AllRanksError, after which training can go
  /// on.
  void run_recoverable(Phase phase, const std::function<void()>& work);
  /// Fails the engine, and tells the other ranks that this one has failed `where`.
  void abort(const std::exception& fault, std::string_view where);

  /// Throws Error after a failure.
  void check_not_failed() const;

  /// Records what the last forward pass threw, or nothing. The application may catch that and go
  /// on.
  void set_forward_fault(std::string message) { forward_fault_ = std::move(message); }
  /// For the engine's destructor. If a forward pass's exception is ending the engine, this tells
  /// the other ranks. Returns whether the engine is ending normally.
  bool shut_down() const;

 private:
  const Environment& environment_;
  PhaseTimers& timers_;
  zero::GradGuard& grad_guard_;
  std::optional<std::string> failure_;
  std::string forward_fault_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace deepshard::engine
