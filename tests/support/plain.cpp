#include <deepshard/tests/support/plain.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <cmath>

namespace deepshard::testing {
namespace {

namespace optim = torch::optim;
using at::Tensor;

template <class Optimizer, class OptimizerOptions>
std::function<void()> stepper(const std::vector<Tensor>& weights, const OptimizerOptions& options) {
  return [optimizer = std::make_shared<Optimizer>(weights, options)] { optimizer->step(); };
}

struct Moments {
  Tensor first;
  Tensor second;
  int steps = 0;
};

void lion(const OptimizerConfig& o, const Tensor& w, Moments& m) {
  w.sub_(o.lr * ((o.beta1 * m.first + (1 - o.beta1) * w.grad()).sign() + o.weight_decay * w));
  m.first = o.beta2 * m.first + (1 - o.beta2) * w.grad();
}

/// As in DeepSpeed, the bias correction scales the learning rate, and is not part of the trust
/// ratio.
void lamb(const OptimizerConfig& o, const Tensor& w, Moments& m) {
  m.first = o.beta1 * m.first + (1 - o.beta1) * w.grad();
  m.second = o.beta2 * m.second + (1 - o.beta2) * w.grad().square();
  const Tensor root = o.eps_inside_sqrt ? (m.second + o.eps).sqrt() : m.second.sqrt() + o.eps;
  const Tensor direction = m.first / root + o.weight_decay * w;
  const auto size = w.norm().item<double>();
  const auto length = direction.norm().item<double>();
  const double trust =
      size > 0 && length > 0 ? std::clamp(size / length, o.min_coeff, o.max_coeff) : 1;
  ++m.steps;
  const double correction =
      std::sqrt(1 - std::pow(o.beta2, m.steps)) / (1 - std::pow(o.beta1, m.steps));
  w.sub_(o.lr * trust * (o.bias_correction ? correction : 1) * direction);
}

/// Newton-Schulz changes only the singular values, so it is applied to those.
Tensor orthogonalized(const Tensor& matrix) {
  auto [left, values, right] = at::linalg_svd(matrix.to(at::kDouble), false);
  values = values / (values.norm() + 1e-7);
  for (int step = 0; step < 5; ++step)
    values = 3.4445 * values - 4.7750 * values.pow(3) + 2.0315 * values.pow(5);
  const double ratio = static_cast<double>(matrix.size(0)) / static_cast<double>(matrix.size(1));
  return (left * values).mm(right) * std::sqrt(std::max(1.0, ratio));
}

void muon(const OptimizerConfig& o, const Tensor& w, Moments& m) {
  const double beta = w.dim() < 2 ? o.beta1 : o.momentum;
  m.first = beta * m.first + (1 - beta) * w.grad();
  if (w.dim() >= 2) {
    const Tensor direction = beta * m.first + (1 - beta) * w.grad();
    w.sub_(o.lr * (orthogonalized(direction.flatten(1)).view(w.sizes()) + o.weight_decay * w));
    return;
  }
  m.second = o.beta2 * m.second + (1 - o.beta2) * w.grad().square();
  ++m.steps;
  const Tensor root = (m.second / (1 - std::pow(o.beta2, m.steps))).sqrt() + o.eps;
  w.sub_(o.adam_lr * (m.first / (1 - std::pow(beta, m.steps)) / root + o.weight_decay * w));
}

std::function<void()> make_step(const std::vector<Tensor>& weights, const OptimizerConfig& o) {
  const auto adam = [&](auto options) {
    return options.betas({o.beta1, o.beta2}).eps(o.eps).weight_decay(o.weight_decay);
  };
  if (o.type == OptimizerType::sgd) {
    return stepper<optim::SGD>(weights, optim::SGDOptions(o.lr)
                                            .momentum(o.momentum)
                                            .dampening(o.dampening)
                                            .nesterov(o.nesterov)
                                            .weight_decay(o.weight_decay));
  }
  if (o.type == OptimizerType::adagrad) {
    return stepper<optim::Adagrad>(weights,
                                   optim::AdagradOptions(o.lr)
                                       .lr_decay(o.lr_decay)
                                       .initial_accumulator_value(o.initial_accumulator_value)
                                       .eps(o.eps)
                                       .weight_decay(o.weight_decay));
  }
  if (o.type == OptimizerType::adam && !o.adam_w_mode) {
    return stepper<optim::Adam>(weights, adam(optim::AdamOptions(o.lr)));
  }
  if (o.type == OptimizerType::adam || o.type == OptimizerType::adamw) {
    return stepper<optim::AdamW>(weights, adam(optim::AdamWOptions(o.lr)));
  }
  std::vector<Moments> moments;
  moments.reserve(weights.size());
  for (const Tensor& w : weights) moments.push_back({at::zeros_like(w), at::zeros_like(w)});
  return [weights, o, moments]() mutable {
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!weights[i].grad().defined()) continue;
      const auto rule = o.type == OptimizerType::lion ? lion : lamb;
      (o.type == OptimizerType::muon ? muon : rule)(o, weights[i], moments[i]);
    }
  };
}

}  // namespace

PlainTrainer::PlainTrainer(const std::shared_ptr<Net>& net, const Config& config)
    : config_(config) {
  for (const Tensor& weight : net->parameters()) {
    const bool seen = std::ranges::any_of(weights_, [&](auto& w) { return w.is_same(weight); });
    if (!seen) {
      weights_.push_back(weight);
      masters_.push_back(weight.detach().clone().requires_grad_());
    }
    if (config.precision.bf16) weight.set_data(weight.to(at::kBFloat16));
    if (config.precision.fp16) weight.set_data(weight.to(at::kHalf));
  }
  step_ = make_step(masters_, config.optimizer);
}

void PlainTrainer::backward(const Tensor& loss) {
  loss.backward();
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Tensor term = std::exchange(weights_[i].mutable_grad(), {});
    Tensor& sum = masters_[i].mutable_grad();
    if (term.defined()) sum = sum.defined() ? sum + term : term.to(masters_[i].dtype());
  }
}

double PlainTrainer::update(double divisor) {
  const at::NoGradGuard no_grad;
  for (const Tensor& master : masters_) {
    if (master.grad().defined()) master.grad().div_(divisor);
  }
  const double limit = config_.gradient_clipping > 0 ? config_.gradient_clipping : INFINITY;
  const double norm = torch::nn::utils::clip_grad_norm_(masters_, limit);
  step_();
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (masters_[i].grad().defined()) weights_[i].copy_(masters_[i]);
    masters_[i].mutable_grad().reset();
  }
  return norm;
}

}  // namespace deepshard::testing
