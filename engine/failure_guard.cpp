#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/failure_guard.h>
#include <deepshard/kernels/cpu_options.h>

namespace deepshard::engine {

void FailureGuard::run(Phase phase, const std::function<void()>& work) {
  const kernels::CpuOptionsGuard cpu_options(environment_.cpu_options);
  model_.grad_guard().disarm();
  timers_.begin(phase);
  failure_ = "it was re-entered, or interrupted";
  try {
    model_.gatherer().finish_updates();
    work();
  } catch (const comm::AllRanksError& fault) {
    failure_ = fault.what();
    throw;
  } catch (const std::exception& fault) {
    abort(fault, phase_name(phase));
    throw;
  }
  failure_.reset();
  timers_.end(phase);
}

void FailureGuard::run_recoverable(Phase phase, const std::function<void()>& work) {
  try {
    run(phase, work);
  } catch (const comm::AllRanksError&) {
    failure_.reset();
    timers_.end(phase);
    throw;
  }
}

void FailureGuard::abort(const std::exception& fault, std::string_view where) {
  const Group& world = environment_.mesh.world();
  const std::string& reason = failure_.emplace(comm::message_of(fault));
  // A group's error already names the rank that caused it.
  world.abort(dynamic_cast<const comm::GroupError*>(&fault) != nullptr
                  ? reason
                  : fmt::format("rank {} failed in {}: {}", world.rank(), where, reason));
}

void FailureGuard::check_not_failed() const {
  if (failure_) fail("this engine cannot go on after an earlier failure: {}", *failure_);
}

bool FailureGuard::shut_down() const {
  const Group& world = environment_.mesh.world();
  const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  if (is_unwinding && !forward_fault_.empty())
    world.abort(fmt::format("rank {} failed in forward: {}", world.rank(), forward_fault_));
  return !is_unwinding && !failure_;
}

}  // namespace deepshard::engine
