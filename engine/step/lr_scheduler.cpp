#include <deepshard/common/fail.h>
#include <deepshard/engine/step/lr_scheduler.h>

#include <cmath>

namespace deepshard::engine {

LRScheduler::LRScheduler(const Config& config, std::function<double(int64_t)> own,
                         zero::ShardedOptimizer& optimizer)
    : base_(config.optimizer),
      scheduler_(config.scheduler),
      own_(std::move(own)),
      optimizer_(optimizer) {
  if (optimizer.client() == nullptr) return;
  base_.lr = optimizer.client()->param_groups().front().options().get_lr();
  if (scheduler_.peak_from_optimizer) scheduler_.max_lr = base_.lr;
}

LRScheduler::Turn::Turn(const LRScheduler& schedule, int64_t update, double gain)
    : rates_(schedule.prepare(update)) {
  rates_.lr *= gain;
  if (schedule.optimizer_.client() == nullptr || gain == 1) return;
  for (auto& group : schedule.optimizer_.client()->param_groups()) {
    before_.emplace_back(&group.options(), group.options().get_lr());
    group.options().set_lr(before_.back().second * gain);
  }
}

LRScheduler::Turn::~Turn() {
  for (const auto& [options, rate] : before_) options->set_lr(rate);
}

config::Hyperparams LRScheduler::prepare(int64_t update) const {
  config::Hyperparams rates = config::hyperparams_at(base_, scheduler_, update);
  if (own_) rates.lr = own_(update);
  if (own_ && (!std::isfinite(rates.lr) || rates.lr < 0)) {
    fail("Options::schedule gave {} for update {}, but a rate must be 0 or more", rates.lr, update);
  }
  if (optimizer_.client() == nullptr) return rates;
  if (own_ || scheduler_.type) {
    optimizer_.set_lr(rates.lr);
  } else {
    rates.lr = optimizer_.client()->param_groups().front().options().get_lr();
  }
  return rates;
}

}  // namespace deepshard::engine
