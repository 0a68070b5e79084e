#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <deepshard/device/versions.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/optimizer.h>

#include <algorithm>
#include <cmath>

namespace deepshard::zero {
namespace {

using device::Rule;

Rule rule_for(const OptimizerConfig& config) {
  switch (config.type) {
    case OptimizerType::sgd:
      return config.momentum == 0 ? Rule::sgd : Rule::momentum;
    case OptimizerType::adagrad:
      return Rule::adagrad;
    case OptimizerType::lion:
      return Rule::lion;
    case OptimizerType::lamb:
      return Rule::lamb_apply;
    case OptimizerType::adam:
    case OptimizerType::adamw:
      break;
  }
  return Rule::adam;
}

}  // namespace

Optimizer::Optimizer(const FlatWeights& weights, std::vector<WeightSettings> settings,
                     const Config& config, const Mesh& mesh)
    : flat_(weights),
      settings_(std::move(settings)),
      config_(config.optimizer),
      fused_(config.cpu.fused_kernels),
      group_(mesh.data()),
      tensor_group_(mesh.tensor()),
      rule_(rule_for(config_)),
      steps_(settings_.size()) {
  const double start = rule_ == Rule::adagrad ? config_.initial_accumulator_value : 0;
  for (const Bucket& bucket : flat_.buckets()) {
    const auto moment = [&](int index) {
      if (index >= device::moments_of(rule_)) return at::Tensor();
      const at::ScalarType type = precision::master_type(bucket.weights.scalar_type());
      return at::full({bucket.owned.size()}, start, bucket.weights.options().dtype(type));
    };
    operands_.push_back({bucket.weights.slice(0, bucket.owned.begin, bucket.owned.end),
                         bucket.master,
                         {},
                         moment(0),
                         moment(1)});
  }
}

void Optimizer::update(const Gradients& gradients, const std::vector<bool>& used,
                       double gradient_scale, const config::Rates& rates) {
  const at::NoGradGuard no_grad;
  Plan plan(steps_.size());
  for (size_t weight = 0; weight < plan.size(); ++weight) {
    if (!used[weight]) continue;
    ++steps_[weight];
    plan[weight].emplace(coefficients(weight, rates)).gradient_scale = gradient_scale;
    device::mark_written(flat_.tensors()[weight]);
  }
  if (rule_ == Rule::lamb_apply) apply_trust_ratios(gradients, plan);
  for (size_t bucket = 0; bucket < operands_.size(); ++bucket) {
    run(rule_, bucket, gradients, plan);
    if (flat_.sharded())
      group_.all_gather(flat_.buckets()[bucket].weights, {"step: updated weights"});
  }
}

int64_t Optimizer::state_bytes() const {
  size_t bytes = 0;
  for (const device::UpdateOperands& state : operands_) {
    for (const at::Tensor& tensor : {state.master, state.first, state.second}) {
      if (tensor.defined()) bytes += tensor.nbytes();
    }
  }
  return static_cast<int64_t>(bytes);
}

device::Coefficients<double> Optimizer::coefficients(size_t weight,
                                                     const config::Rates& rates) const {
  const auto step = static_cast<double>(steps_[weight]);
  const double decay = settings_[weight].weight_decay;
  const double lr = rates.lr * settings_[weight].lr_scale;
  device::Coefficients<double> c{.l2 = decay, .rate = lr, .eps = config_.eps};
  if (config_.type == OptimizerType::sgd) {
    c.beta1 = config_.momentum;
    c.gain1 = steps_[weight] == 1 ? 1 : 1 - config_.dampening;
    c.nesterov = config_.nesterov;
    return c;
  }
  if (config_.type == OptimizerType::adagrad) {
    c.rate = lr / (1 + (step - 1) * config_.lr_decay);
    return c;
  }
  c.beta1 = rates.beta1;
  c.gain1 = 1 - rates.beta1;
  c.beta2 = rates.beta2;
  c.gain2 = 1 - rates.beta2;
  const bool lamb = config_.type == OptimizerType::lamb;
  if (!lamb && (config_.type != OptimizerType::adam || config_.adam_w_mode)) {
    c.l2 = 0;
    c.keep = 1 - lr * decay;
  }
  if (config_.type != OptimizerType::lion && config_.bias_correction) {
    c.root_scale = 1 / std::sqrt(1 - std::pow(rates.beta2, step));
    c.rate = lr / (1 - std::pow(rates.beta1, step)) / (lamb ? c.root_scale : 1);
  }
  if (lamb && config_.eps_inside_sqrt) std::swap(c.eps, c.eps_inside);
  return c;
}

/// LAMB needs each weight's whole norm, though the weight may straddle several ranks' chunks, or be
/// split.
void Optimizer::apply_trust_ratios(const Gradients& gradients, Plan& plan) {
  std::vector<device::LambSquares> sums(plan.size());
  for (size_t bucket = 0; bucket < operands_.size(); ++bucket) {
    const auto found = run(Rule::lamb_measure, bucket, gradients, plan);
    if (!flat_.buckets()[bucket].split && tensor_group_.rank() != 0) continue;  // counted once
    const auto& members = flat_.buckets()[bucket].layout.members;
    for (size_t i = 0; i < members.size(); ++i) sums[members[i].item] = found[i];
  }
  const at::Tensor numbers = at::from_blob(sums.data(), {2 * std::ssize(sums)}, at::kDouble);
  if (flat_.sharded()) group_.all_reduce(numbers, {"step: LAMB's norms"});
  tensor_group_.all_reduce(numbers, {"step: LAMB's norms"});
  for (size_t weight = 0; weight < plan.size(); ++weight) {
    const auto [squares, direction] = sums[weight];
    auto& planned = plan[weight];
    if (!planned || squares == 0 || direction == 0) continue;
    planned->rate *=
        std::clamp(std::sqrt(squares / direction), config_.min_coeff, config_.max_coeff);
  }
}

std::vector<device::LambSquares> Optimizer::run(Rule rule, size_t bucket,
                                                const Gradients& gradients, const Plan& plan) {
  const Bucket& record = flat_.buckets()[bucket];
  std::vector<device::Segment> segments;
  for (const auto& [weight, range] : record.layout.members) {
    const auto& planned = plan[weight];
    const Range mine = clip(range, record.owned);
    segments.push_back(planned ? device::Segment{mine.begin, mine.end, *planned}
                               : device::Segment{});
  }
  operands_[bucket].gradient = gradients.owned(bucket);
  return device::update(rule, operands_[bucket], segments, fused_);
}

}  // namespace deepshard::zero
