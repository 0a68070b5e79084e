// DeepSpeed advances its schedules after each update, from a counter that starts at -1. So the
// warm-up schedules reach position 0 only at the second update.
#include <deepshard/config_schemas/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace deepshard::config {
namespace {

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

double between(double from, double to, double share) { return from + (to - from) * share; }

double warmup_lr(const SchedulerConfig& s, double base, int64_t update) {
  const bool cosine = s.type == SchedulerType::warmup_cosine;
  const int64_t i = update - 2;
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

double range_test_lr(const SchedulerConfig& s, int64_t update) {
  const double intervals = ratio(update - 1, s.step_size);
  return s.min_lr * (1 + s.step_rate * (s.staircase ? std::floor(intervals) : intervals));
}

/// How far up the cycle is, from 0 to 1.
double cycle_height(const SchedulerConfig& s, int64_t done) {
  const int64_t length = s.first_steps + s.second_steps;
  if (done >= length) return 0;
  const bool rising = done <= s.first_steps;
  const int64_t from_foot = rising ? done : length - done;
  const int64_t slope = rising ? s.first_steps : s.second_steps;
  const auto stairs = static_cast<double>(rising ? s.first_stairs : s.second_stairs);
  if (stairs == 0) return ratio(from_foot, slope);
  return std::floor(static_cast<double>(from_foot) * stairs / static_cast<double>(slope)) / stairs;
}

Hyperparams one_cycle(const SchedulerConfig& s, Hyperparams rates, int64_t update) {
  const double height = cycle_height(s, update - 1);
  const int64_t past = std::max<int64_t>(0, update - 1 - s.first_steps - s.second_steps);
  const double intervals = s.decay_steps == 0 ? 0 : ratio(past, s.decay_steps);
  rates.lr = between(s.min_lr, s.max_lr, height) / (1 + s.decay_lr_rate * intervals);
  if (s.cycle_momentum) {
    rates.beta1 = update == 1 ? s.min_momentum
                              : between(s.max_momentum, s.min_momentum, height) *
                                    (1 + s.decay_momentum_rate * intervals);
    rates.beta2 = 0.99;
  }
  return rates;
}

}  // namespace

Hyperparams hyperparams_at(const OptimizerConfig& optimizer, const SchedulerConfig& scheduler,
                           int64_t update) {
  Hyperparams rates{optimizer.lr, optimizer.beta1, optimizer.beta2};
  // A schedule that starts part of the way in sets nothing before its first advance.
  if (!scheduler.type || (update == 1 && scheduler.last_batch_iteration >= 0)) return rates;
  update += scheduler.last_batch_iteration + 1;
  if (scheduler.type == SchedulerType::one_cycle) return one_cycle(scheduler, rates, update);
  rates.lr = scheduler.type == SchedulerType::range_test
                 ? range_test_lr(scheduler, update)
                 : warmup_lr(scheduler, optimizer.lr, update);
  return rates;
}

}  // namespace deepshard::config
