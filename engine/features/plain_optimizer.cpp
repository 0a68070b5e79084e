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
                                const OptimizerConfig& options) {
  if (steps_++ == 0) first_ = second_ = at::zeros_like(param);
  const double lr = options.lr;
  const double decay = options.weight_decay;
  if (uses_muon_) return param * (1 - lr * decay) - lr * muon_direction(gradient, options.momentum);
  if (options.type == OptimizerType::sgd)
    return param - lr * sgd_direction(gradient + decay * param, options);
  if (options.type == OptimizerType::adagrad) {
    const at::Tensor g = gradient + decay * param;
    second_ = second_ + g.square();
    return param - lr / (1 + (steps_ - 1) * options.lr_decay) * g /
                       ((second_ + options.initial_accumulator_value).sqrt() + options.eps);
  }
  if (options.type == OptimizerType::lion) {
    const at::Tensor direction = (options.beta1 * first_ + (1 - options.beta1) * gradient).sign();
    first_ = options.beta2 * first_ + (1 - options.beta2) * gradient;
    return param - lr * (direction + decay * param);
  }
  return adam_or_lamb(param, gradient, options);
}

at::Tensor PlainOptimizer::sgd_direction(const at::Tensor& gradient,
                                         const OptimizerConfig& options) {
  if (options.momentum == 0) return gradient;
  first_ = steps_ == 1 ? gradient : options.momentum * first_ + (1 - options.dampening) * gradient;
  return options.nesterov ? gradient + options.momentum * first_ : first_;
}

/// The Newton-Schulz iteration applies a polynomial to each singular value.
at::Tensor PlainOptimizer::muon_direction(const at::Tensor& gradient, double beta) {
  first_ = beta * first_ + (1 - beta) * gradient;
  const at::Tensor local = (beta * first_ + (1 - beta) * gradient).to(at::kCPU, at::kDouble);
  if (local.numel() == 0) return gradient;
  const int ranks = shard_group_.size();
  const at::Tensor parts = at::stack(std::vector(ranks, local)).contiguous();
  shard_group_.all_gather(parts, {"verify: a matrix"});
  const at::Tensor whole = ranks == 1 ? local : shard_.join(parts.unbind());
  const at::Tensor matrices = whole.dim() == 4 ? whole.flatten(1) : whole;
  auto [left, values, right] = at::linalg_svd(matrices, /*full_matrices=*/false);
  values = values / (values.norm(2, -1, true) + 1e-7);
  for (int step = 0; step < 5; ++step)
    values = 3.4445 * values - 4.7750 * values.pow(3) + 2.0315 * values.pow(5);
  const double aspect =
      static_cast<double>(matrices.size(-2)) / static_cast<double>(matrices.size(-1));
  const at::Tensor result =
      ((left * values.unsqueeze(-2)).matmul(right) * std::sqrt(std::max(1.0, aspect)))
          .reshape(whole.sizes());
  return (ranks == 1 ? result : shard_.cut(result, shard_group_.rank(), ranks))
      .to(gradient.options());
}

at::Tensor PlainOptimizer::adam_or_lamb(const at::Tensor& param, const at::Tensor& gradient,
                                        const OptimizerConfig& options) {
  const double lr = options.lr;
  const at::Tensor decay = options.weight_decay * param;
  const bool coupled =
      (options.type == OptimizerType::adam || options.type == OptimizerType::muon) &&
      !options.adam_w_mode;
  const at::Tensor g = coupled ? gradient + decay : gradient;
  first_ = options.beta1 * first_ + (1 - options.beta1) * g;
  second_ = options.beta2 * second_ + (1 - options.beta2) * g.square();
  const bool corrects = options.bias_correction || options.type == OptimizerType::muon;
  const double bias1 = corrects ? 1 - std::pow(options.beta1, steps_) : 1;
  const double bias2 = corrects ? 1 - std::pow(options.beta2, steps_) : 1;
  if (options.type != OptimizerType::lamb) {
    const at::Tensor direction = first_ / bias1 / ((second_ / bias2).sqrt() + options.eps);
    return param - lr * (coupled ? direction : direction + decay);
  }
  const at::Tensor root =
      options.eps_inside_sqrt ? (second_ + options.eps).sqrt() : second_.sqrt() + options.eps;
  const at::Tensor direction = first_ / root + decay;
  const double size = norm_across(param, shard_group_);
  const double length = norm_across(direction, shard_group_);
  const double trust =
      size > 0 && length > 0 ? std::clamp(size / length, options.min_coeff, options.max_coeff) : 1;
  return param - lr * trust * std::sqrt(bias2) / bias1 * direction;
}

}  // namespace deepshard::engine
