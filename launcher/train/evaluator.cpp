#include <deepshard/launcher/train/evaluator.h>
#include <deepshard/launcher/train/passes.h>
#include <fmt/format.h>

#include <cmath>

namespace deepshard::launcher {

Evaluator::Evaluator(Job& job, const TrainArguments& arguments, Progress& progress)
    : job_(job),
      arguments_(arguments.eval),
      progress_(progress),
      is_regular_(job.held_out_samples > 0 && arguments_.strategy != "no" &&
                  (job.epochs || !arguments_.files.empty() || arguments_.every > 0 ||
                   arguments_.load_best || !arguments_.strategy.empty())) {}

std::optional<double> Evaluator::baseline() {
  if (!is_regular_ || job_.step > 0) return std::nullopt;
  const double loss = launcher::evaluate(job_);
  progress_.print(fmt::format("held-out loss {:.4f} before training", loss));
  return baseline_ = loss;
}

bool Evaluator::is_due() const {
  if (job_.held_out_samples > 0 && job_.step == job_.steps) return true;
  if (!is_regular_) return false;
  if (arguments_.every > 0 && arguments_.strategy != "epoch")
    return job_.step % arguments_.every == 0;
  const int64_t batch = job_.epochs ? 1 : job_.engine->config().batch.global;
  return job_.position % job_.training_samples < batch;  // an epoch has ended
}

double Evaluator::evaluate() {
  const double loss = launcher::evaluate(job_);
  progress_.print(fmt::format("held-out loss {:.4f}{}", loss,
                              is_regular_ ? fmt::format(" after step {}", job_.step) : ""));
  std::optional<RunRecord::Best>& best = job_.work.record.best;
  if (is_regular_ && std::isfinite(loss) && (!best || loss < best->loss))
    best = {loss, job_.step, job_.work.eval_data};
  return loss;
}

void Evaluator::conclude() const {
  const std::optional<RunRecord::Best>& best = job_.work.record.best;
  if (best && baseline_ && best->loss >= *baseline_)
    progress_.print(fmt::format(
        "warning: the held-out loss never fell below the {:.4f} that it had before training",
        *baseline_));
  if (!best || best->step == job_.step) return;
  const char* const use = arguments_.load_best ? "; export and generate take that checkpoint"
                                               : "; deepshard export --best takes that checkpoint";
  const bool is_saved = job_.engine->mesh().world().rank() == 0 && !job_.folder->path().empty() &&
                        find_best(job_.folder->path());
  progress_.print(fmt::format("the lowest held-out loss was {:.4f}, after step {}{}", best->loss,
                              best->step, is_saved ? use : ""));
}

}  // namespace deepshard::launcher
