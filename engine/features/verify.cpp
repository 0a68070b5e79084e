#include <deepshard/common/fail.h>
#include <deepshard/engine/features/verify.h>

namespace deepshard::engine {

Verifier& Verify::start(const GradAccumulator& accumulator) {
  if (verifier_) return *verifier_;
  if (stepper_.counters().step > 0 || !accumulator.is_empty())
    fail(
        "verify needs the optimizer's history, so it covers only the first steps; call it from the "
        "first micro-batch on");
  guard_.run(Phase::verify, [&] {
    verifier_ = std::make_unique<Verifier>(model_, environment_, features_, client_,
                                           stepper_.optimizer().client());
  });
  return *verifier_;
}

void Verify::stop(bool after_pass) {
  if (after_pass && verifier_) has_held_memory_ = true;
  verifier_.reset();
}

void Verify::after_reduce(Step& step) {
  if (std::exchange(has_held_memory_, false) || verifier_) step.is_typical = false;
}

void Verify::before_update(const Step& step) {
  if (verifier_) verifier_->check_gradients(step.totals, step.result->update());
}

void Verify::after_update(const Step& step) {
  if (verifier_ && !step.result->update().skipped) verifier_->check_update(step.param_options);
}

}  // namespace deepshard::engine
