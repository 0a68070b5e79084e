#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <deepshard/engine/features/plain_optimizer.h>

#include <algorithm>
#include <cmath>

namespace deepshard::engine {

double norm_across(const at::Tensor& part, const Group& shard_group) {
  const at::Tensor squares = part.to(at::kDouble).square().sum().cpu();
  shard_group.all_reduce(squares, {"verify: a norm"});
  return std::sqrt(squares.item<double>());
}

at::Tensor PlainOptimizer::step(const at::Tensor& param, const at::Tensor& gradient,
                                const config::Hyperparams& hyperparams) {
  if (steps_++ == 0) first_ = second_ = at::zeros_like(param);
  const double lr = hyperparams.lr * settings_.lr_scale;
  const double decay = settings_.weight_decay;
  if (config_.type == OptimizerType::sgd)
    return param - lr * sgd_direction(gradient + decay * param);
  if (config_.type == OptimizerType::adagrad) {
    const at::Tensor g = gradient + decay * param;
    second_ = second_ + g.square();
    return param - lr / (1 + (steps_ - 1) * config_.lr_decay) * g /
                       ((second_ + config_.initial_accumulator_value).sqrt() + config_.eps);
  }
  if (config_.type == OptimizerType::lion) {
    const at::Tensor direction =
        (hyperparams.beta1 * first_ + (1 - hyperparams.beta1) * gradient).sign();
    first_ = hyperparams.beta2 * first_ + (1 - hyperparams.beta2) * gradient;
    return param - lr * (direction + decay * param);
  }
  return adam_or_lamb(param, gradient, hyperparams, lr);
}

at::Tensor PlainOptimizer::sgd_direction(const at::Tensor& gradient) {
  if (config_.momentum == 0) return gradient;
  first_ = steps_ == 1 ? gradient : config_.momentum * first_ + (1 - config_.dampening) * gradient;
  return config_.nesterov ? gradient + config_.momentum * first_ : first_;
}

at::Tensor PlainOptimizer::adam_or_lamb(const at::Tensor& param, const at::Tensor& gradient,
                                        const config::Hyperparams& hyperparams, double lr) {
  const at::Tensor decay = settings_.weight_decay * param;
  const bool coupled = config_.type == OptimizerType::adam && !config_.adam_w_mode;
  const at::Tensor g = coupled ? gradient + decay : gradient;
  first_ = hyperparams.beta1 * first_ + (1 - hyperparams.beta1) * g;
  second_ = hyperparams.beta2 * second_ + (1 - hyperparams.beta2) * g.square();
  const double bias1 = config_.bias_correction ? 1 - std::pow(hyperparams.beta1, steps_) : 1;
  const double bias2 = config_.bias_correction ? 1 - std::pow(hyperparams.beta2, steps_) : 1;
  if (config_.type != OptimizerType::lamb) {
    const at::Tensor direction = first_ / bias1 / ((second_ / bias2).sqrt() + config_.eps);
    return param - lr * (coupled ? direction : direction + decay);
  }
  const at::Tensor root =
      config_.eps_inside_sqrt ? (second_ + config_.eps).sqrt() : second_.sqrt() + config_.eps;
  const at::Tensor direction = first_ / root + decay;
  const double size = norm_across(param, shard_group_);
  const double length = norm_across(direction, shard_group_);
  const double trust =
      size > 0 && length > 0 ? std::clamp(size / length, config_.min_coeff, config_.max_coeff) : 1;
  return param - lr * trust * std::sqrt(bias2) / bias1 * direction;
}

}  // namespace deepshard::engine
