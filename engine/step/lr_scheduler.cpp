#include <deepshard/common/fail.h>
#include <deepshard/engine/step/lr_scheduler.h>

#include <cmath>

namespace deepshard::engine {

LRScheduler::LRScheduler(const Config& config, std::function<double(int64_t)> client_schedule,
                         zero::ShardedOptimizer& optimizer)
    : base_(config.optimizer),
      scheduler_(config.scheduler),
      client_schedule_(std::move(client_schedule)),
      optimizer_(optimizer) {
  if (optimizer.client() == nullptr) return;
  base_.lr = optimizer.client()->param_groups().front().options().get_lr();
  if (scheduler_.max_lr_from_optimizer) scheduler_.max_lr = base_.lr;
}

LRScheduler::LRGuard::LRGuard(const LRScheduler& schedule, int64_t step, double gain)
    : hyperparams_(schedule.prepare(step)) {
  hyperparams_.lr *= gain;
  if (schedule.optimizer_.client() == nullptr || gain == 1) return;
  for (auto& group : schedule.optimizer_.client()->param_groups()) {
    before_.emplace_back(&group.options(), group.options().get_lr());
    group.options().set_lr(before_.back().second * gain);
  }
}

LRScheduler::LRGuard::~LRGuard() {
  for (const auto& [options, lr] : before_) options->set_lr(lr);
}

config::Hyperparams LRScheduler::prepare(int64_t step) const {
  config::Hyperparams hyperparams = config::hyperparams_at(base_, scheduler_, step);
  if (client_schedule_) hyperparams.lr = client_schedule_(step);
  if (client_schedule_ && (!std::isfinite(hyperparams.lr) || hyperparams.lr < 0)) {
    fail("Options::schedule gave {} for step {}, but a learning rate must be 0 or more",
         hyperparams.lr, step);
  }
  if (optimizer_.client() == nullptr) return hyperparams;
  if (client_schedule_ || scheduler_.type || scheduler_.trainer_type) {
    optimizer_.set_lr(hyperparams.lr);
  } else {
    hyperparams.lr = optimizer_.client()->param_groups().front().options().get_lr();
  }
  return hyperparams;
}

}  // namespace deepshard::engine
