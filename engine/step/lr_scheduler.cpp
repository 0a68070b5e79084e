#include <deepshard/common/fail.h>
#include <deepshard/engine/step/lr_scheduler.h>
#include <deepshard/torch_ext/identity.h>

#include <cmath>

namespace deepshard::engine {

LRScheduler::LRScheduler(const Environment& environment, const ShardedModel& model,
                         std::function<double(int64_t)> client_schedule,
                         zero::ShardedOptimizer& optimizer)
    : binding_(environment.binding),
      model_(model),
      base_(environment.config.optimizer),
      scheduler_(environment.config.scheduler),
      client_schedule_(std::move(client_schedule)),
      optimizer_(optimizer) {
  if (optimizer.client() == nullptr) return;
  base_.lr = optimizer.client()->param_groups().front().options().get_lr();
  if (scheduler_.max_lr_from_optimizer) scheduler_.max_lr = base_.lr;
}

LRScheduler::LRGuard::LRGuard(const LRScheduler& schedule, int64_t step, double gain,
                              const std::vector<bool>& used)
    : by_param_(used.size(), schedule.base_) {
  lr_ = gain * (schedule.binding_.param_groups ? schedule.follow_groups(used, by_param_)
                                               : schedule.follow_schedule(step, by_param_));
  for (size_t i = 0; const zero::ParamSettings& settings : schedule.model_.built().settings) {
    OptimizerConfig& options = by_param_[i++];
    options.lr = options.lr * gain * settings.lr_scale;
    options.weight_decay = settings.weight_decay.value_or(options.weight_decay);
  }
  if (schedule.optimizer_.client() == nullptr || gain == 1) return;
  for (auto& group : schedule.optimizer_.client()->param_groups()) {
    before_.emplace_back(&group.options(), group.options().get_lr());
    group.options().set_lr(before_.back().second * gain);
  }
}

LRScheduler::LRGuard::~LRGuard() {
  for (const auto& [options, lr] : before_) options->set_lr(lr);
}

double LRScheduler::follow_schedule(int64_t step, std::vector<OptimizerConfig>& by_param) const {
  config::Hyperparams hyperparams = config::hyperparams_at(base_, scheduler_, step);
  if (client_schedule_) hyperparams.lr = client_schedule_(step);
  if (client_schedule_ && (!std::isfinite(hyperparams.lr) || hyperparams.lr < 0)) {
    fail("Options::schedule gave {} for step {}, but a learning rate must be 0 or more",
         hyperparams.lr, step);
  }
  for (OptimizerConfig& options : by_param) {
    options.lr = hyperparams.lr;
    options.beta1 = hyperparams.beta1;
    options.beta2 = hyperparams.beta2;
  }
  if (optimizer_.client() == nullptr) {
    if (base_.type == OptimizerType::muon) follow_adam_schedule(step, hyperparams.lr, by_param);
    return hyperparams.lr;
  }
  if (client_schedule_ || scheduler_.type || scheduler_.trainer_type) {
    optimizer_.set_lr(hyperparams.lr);
  } else {
    hyperparams.lr = optimizer_.client()->param_groups().front().options().get_lr();
  }
  return hyperparams.lr;
}

/// A schedule that starts from the optimizer's rate starts from each of Muon's two. The
/// application's schedule gives the matrices' rate, and the other keeps its ratio to that.
void LRScheduler::follow_adam_schedule(int64_t step, double muon_lr,
                                       std::vector<OptimizerConfig>& by_param) const {
  OptimizerConfig adam = base_;
  SchedulerConfig scheduler = scheduler_;
  adam.lr = base_.adam_lr;
  if (scheduler.max_lr_from_optimizer) scheduler.max_lr = adam.lr;
  const double lr = client_schedule_ && base_.lr > 0
                        ? muon_lr * adam.lr / base_.lr
                        : config::hyperparams_at(adam, scheduler, step).lr;
  const zero::FlatParams& flat = model_.params();
  for (size_t i = 0; i < by_param.size(); ++i) {
    if (!flat.buckets()[flat.params()[i].bucket].uses_muon) by_param[i].lr = lr;
  }
}

double LRScheduler::follow_groups(const std::vector<bool>& used,
                                  std::vector<OptimizerConfig>& by_param) const {
  const std::vector<ParamGroup> groups = binding_.param_groups();
  std::unordered_map<torch_ext::TensorId, const OptimizerConfig*> options_of;
  for (size_t i = 0; i < groups.size(); ++i) {
    const auto& [params, options] = groups[i];
    if (!std::isfinite(options.lr) || options.lr < 0)
      fail("parameter group {} has the learning rate {}, but it must be 0 or more", i, options.lr);
    if (optimizer_.client() != nullptr)
      optimizer_.client()->param_groups().at(i).options().set_lr(options.lr);
    for (const at::Tensor& param : params) options_of[torch_ext::tensor_id(param)] = &options;
  }
  const zero::FlatParams& flat = model_.params();
  for (size_t i = 0; i < by_param.size(); ++i) {
    if (const auto found = options_of.find(torch_ext::tensor_id(flat.tensors()[i]));
        found != options_of.end()) {
      by_param[i] = *found->second;
    } else if (used[i]) {
      fail(
          "parameter {} has a gradient, but is in none of the optimizer's groups; add it to one, "
          "or freeze it",
          flat.params()[i].name());
    }
  }
  return groups.empty() ? 0 : groups.front().options.lr;
}

}  // namespace deepshard::engine
