// DeepSpeed advances its schedules after each step, from a counter that starts at -1. So the
// warm-up schedules reach position 0 only at the second step.
#include <deepshard/config_schemas/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace deepshard::config {
namespace {

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

double between(double from, double to, double share) { return from + (to - from) * share; }

double warmup_lr(const SchedulerConfig& s, double base, int64_t step) {
  const bool cosine = s.type == SchedulerType::warmup_cosine;
  const int64_t i = step - 2;
  if (i < 0) return cosine ? 0 : s.min_lr;
  const int64_t warmup = std::max<int64_t>(2, s.warmup_steps);
  if (i < warmup) {
    const double ramp =
        s.warmup_type == WarmupType::linear ? ratio(i, warmup) : std::log(i + 1) / std::log(warmup);
    return cosine ? base * between(s.warmup_min_ratio, 1, ramp) : between(s.min_lr, s.max_lr, ramp);
  }
  if (s.type == SchedulerType::warmup) return s.max_lr;
  const int64_t decay = std::max<int64_t>(1, s.total_steps - warmup);
  if (!cosine) return between(s.min_lr, s.max_lr, std::max(0.0, ratio(s.total_steps - i, decay)));
  const double progress = std::min(1.0, ratio(i - warmup + 1, decay));
  return base * between(s.cos_min_ratio, 1, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

/// Returns the factor of the learning rate after `done` steps.
double trainer_factor(const SchedulerConfig& s, int64_t done) {
  if (done < s.warmup_steps) return ratio(done, s.warmup_steps);
  const double progress = std::min(
      1.0, ratio(done - s.warmup_steps, std::max<int64_t>(1, s.total_steps - s.warmup_steps)));
  if (s.trainer_type == TrainerSchedule::linear) return 1 - progress;
  return s.trainer_type == TrainerSchedule::cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2
                                                   : 1;
}

double range_test_lr(const SchedulerConfig& s, int64_t step) {
  const double intervals = ratio(step - 1, s.step_size);
  return s.min_lr * (1 + s.step_rate * (s.staircase ? std::floor(intervals) : intervals));
}

/// Returns the height of the cycle after `done` steps, from 0 at its ends to 1 at its peak.
double cycle_height(const SchedulerConfig& s, int64_t done) {
  const int64_t length = s.first_steps + s.second_steps;
  if (done >= length) return 0;
  const bool rising = done <= s.first_steps;
  const int64_t from_bottom = rising ? done : length - done;
  const int64_t slope = rising ? s.first_steps : s.second_steps;
  const auto stairs = static_cast<double>(rising ? s.first_stairs : s.second_stairs);
  if (stairs == 0) return ratio(from_bottom, slope);
  return std::floor(static_cast<double>(from_bottom) * stairs / static_cast<double>(slope)) /
         stairs;
}

Hyperparams one_cycle(const SchedulerConfig& s, Hyperparams hyperparams, int64_t step) {
  const double height = cycle_height(s, step - 1);
  const int64_t after_cycle = std::max<int64_t>(0, step - 1 - s.first_steps - s.second_steps);
  const double intervals = s.decay_steps == 0 ? 0 : ratio(after_cycle, s.decay_steps);
  hyperparams.lr = between(s.min_lr, s.max_lr, height) / (1 + s.decay_lr_rate * intervals);
  if (s.cycle_momentum) {
    hyperparams.beta1 = step == 1 ? s.min_momentum
                                  : between(s.max_momentum, s.min_momentum, height) *
                                        (1 + s.decay_momentum_rate * intervals);
    hyperparams.beta2 = 0.99;
  }
  return hyperparams;
}

}  // namespace

Hyperparams hyperparams_at(const OptimizerConfig& optimizer, const SchedulerConfig& scheduler,
                           int64_t step) {
  Hyperparams hyperparams{optimizer.lr, optimizer.beta1, optimizer.beta2};
  if (scheduler.trainer_type) hyperparams.lr *= trainer_factor(scheduler, step - 1);
  // A schedule that starts part of the way in sets nothing before its first advance.
  if (!scheduler.type || (step == 1 && scheduler.last_batch_iteration >= 0)) return hyperparams;
  step += scheduler.last_batch_iteration + 1;
  if (scheduler.type == SchedulerType::one_cycle) return one_cycle(scheduler, hyperparams, step);
  hyperparams.lr = scheduler.type == SchedulerType::range_test
                       ? range_test_lr(scheduler, step)
                       : warmup_lr(scheduler, optimizer.lr, step);
  return hyperparams;
}

}  // namespace deepshard::config
