#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/optimizer.h>

#include <algorithm>
#include <cmath>

namespace deepshard::zero {
namespace {

using device::Rule;

// Offloaded state passes through buffers of this many elements, three sets at a time.
constexpr int64_t kLargestOffloadedPiece = int64_t{1} << 20;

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

/// A part of one bucket's owned range.
struct Optimizer::Piece {
  size_t bucket;
  Range range;
  std::shared_ptr<Loan> gradient{};
  std::array<std::shared_ptr<Loan>, 4> state{};  // the weights, the master and the moments, or null
};

Optimizer::Optimizer(const FlatWeights& weights, std::vector<WeightSettings> settings,
                     const Config& config, Home& home)
    : flat_(weights),
      home_(home),
      settings_(std::move(settings)),
      config_(config.optimizer),
      fused_(config.cpu.fused_kernels),
      piece_size_(std::max(kAlignment, config.zero.sub_group_size / kAlignment * kAlignment)),
      where_(home.offloads(weights.device()) ? at::kCPU : weights.device()),
      rule_(rule_for(config_)),
      steps_(settings_.size()),
      moments_(weights.buckets().size()) {
  if (home.offloads(weights.device()) || config.zero.offload_param.device == OffloadDevice::nvme) {
    piece_size_ = std::min(piece_size_, kLargestOffloadedPiece);
  }
  for (size_t bucket = 0; bucket < moments_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].dormant) wake(bucket);
  }
  if (rule_ != Rule::lamb_apply) return;
  counted_ = at::ones({std::ssize(steps_), 1}, at::kDouble);
  for (size_t weight = 0; weight < steps_.size() && flat_.mesh().tensor().rank() != 0; ++weight) {
    if (!flat_.buckets()[flat_.weights()[weight].bucket].split)
      counted_.mutable_data_ptr<double>()[weight] = 0;
  }
  counted_ = counted_.to(where_);
}

void Optimizer::wake(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  const at::TensorOptions options = record.options.dtype(
      precision::master_type(c10::typeMetaToScalarType(record.options.dtype())));
  for (int i = 0; i < device::moments_of(rule_); ++i)
    moments_[bucket][i] = home_.zeros(record.owned.size(), options, MemoryKind::optimizer);
  if (rule_ == Rule::adagrad && config_.initial_accumulator_value != 0) {
    moments_[bucket][0].write(
        at::full({record.owned.size()}, config_.initial_accumulator_value, options));
  }
}

std::string_view Optimizer::family() const {
  if (config_.type == OptimizerType::sgd) return "SGD";
  return rule_ == Rule::adam      ? "Adam"
         : rule_ == Rule::adagrad ? "Adagrad"
         : rule_ == Rule::lion    ? "Lion"
                                  : "Lamb";
}

std::vector<Optimizer::Moment> Optimizer::moments(size_t bucket) const {
  const auto& [first, second] = moments_[bucket];
  if (!first.defined()) return {};
  if (rule_ == Rule::adagrad) return {{"sum", config_.initial_accumulator_value, first}};
  if (second.defined()) return {{"exp_avg", 0, first}, {"exp_avg_sq", 0, second}};
  return {{rule_ == Rule::lion ? "exp_avg" : "momentum_buffer", 0, first}};
}

void Optimizer::update(const Gradients& gradients, const std::vector<bool>& used,
                       double gradient_scale, const config::Rates& rates) {
  apply(gradients, used, gradient_scale, {}, rates);
}

bool Optimizer::obeys_gates() const {
  return fused_ && device::accelerator_of(where_) != nullptr &&
         std::ranges::all_of(flat_.buckets(), [](const Bucket& bucket) {
           return bucket.dormant || device::grid_type(bucket.shard.type());
         });
}

void Optimizer::update_if(const at::Tensor& gate, const Gradients& gradients,
                          const std::vector<bool>& used, const config::Rates& rates) {
  apply(gradients, used, 0, gate, rates);
}

void Optimizer::retract(const std::vector<bool>& used) {
  for (size_t weight = 0; weight < steps_.size(); ++weight) steps_[weight] -= used[weight] ? 1 : 0;
}

void Optimizer::apply(const Gradients& gradients, const std::vector<bool>& used,
                      double gradient_scale, const at::Tensor& gate, const config::Rates& rates) {
  Plan plan(steps_.size());
  for (size_t weight = 0; weight < plan.size(); ++weight) {
    if (!used[weight]) continue;
    ++steps_[weight];
    plan[weight].emplace(coefficients(weight, rates)).gradient_scale = gradient_scale;
  }
  run(rule_, gradients, plan,
      {gate, rule_ == Rule::lamb_apply ? trust_ratios(gradients, plan, gate) : at::Tensor(), {}});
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
at::Tensor Optimizer::trust_ratios(const Gradients& gradients, const Plan& plan,
                                   const at::Tensor& gate) {
  const at::Tensor sums = at::zeros({std::ssize(plan), 2}, counted_.options());
  run(Rule::lamb_measure, gradients, plan, {gate, {}, sums});
  sums.mul_(counted_);
  if (flat_.sharded()) flat_.mesh().data().all_reduce(sums, {"step: LAMB's norms"});
  flat_.mesh().tensor().all_reduce(sums, {"step: LAMB's norms"});
  return sums.select(1, 0)
      .div(sums.select(1, 1))
      .sqrt_()
      .clamp_(config_.min_coeff, config_.max_coeff)
      .masked_fill_(sums.eq(0).any(1), 1);
}

/// While one piece is computed, the next is being read and the last written.
void Optimizer::run(Rule rule, const Gradients& gradients, const Plan& plan,
                    const device::Steering& steering) {
  std::vector<Piece> pieces = cut(plan);
  const auto retire = [](Piece& piece) {
    for (auto& loan : piece.state) {
      if (loan) std::exchange(loan, nullptr)->finish();
    }
  };
  if (!pieces.empty()) borrow(pieces.front(), gradients);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i + 1 < pieces.size()) borrow(pieces[i + 1], gradients);
    Piece& piece = pieces[i];
    const Bucket& bucket = flat_.buckets()[piece.bucket];
    const Range window{bucket.owned.begin + piece.range.begin,
                       bucket.owned.begin + piece.range.end};
    std::vector<device::Segment> segments;
    for (const auto& [weight, range] : bucket.layout.members) {
      const auto& planned = plan[weight];
      const Range mine = clip(range, window);
      if (planned && mine.size() > 0)
        segments.push_back({mine.begin, mine.end, *planned, static_cast<int64_t>(weight)});
    }
    const auto get = [&](size_t slot) {
      return piece.state[slot] ? piece.state[slot]->get() : at::Tensor();
    };
    device::update(rule, {get(0), get(1), piece.gradient->get(), get(2), get(3)}, segments,
                   steering, fused_);
    piece.gradient.reset();
    for (const auto& loan : piece.state) {
      if (loan) loan->give_back();
    }
    if (i > 0) retire(pieces[i - 1]);
  }
  if (!pieces.empty()) retire(pieces.back());
}

std::vector<Optimizer::Piece> Optimizer::cut(const Plan& plan) const {
  std::vector<Piece> pieces;
  for (size_t bucket = 0; bucket < moments_.size(); ++bucket) {
    const Bucket& record = flat_.buckets()[bucket];
    const auto is_planned = [&](const Member& member) { return plan[member.item].has_value(); };
    if (std::ranges::none_of(record.layout.members, is_planned)) continue;
    for (int64_t at = 0, length = 0; at < record.owned.size(); at += length) {
      length = std::min(piece_size_, record.owned.size() - at);
      pieces.push_back({bucket, {at, at + length}});
    }
  }
  return pieces;
}

void Optimizer::borrow(Piece& piece, const Gradients& gradients) const {
  const Bucket& bucket = flat_.buckets()[piece.bucket];
  const auto& [first, second] = moments_[piece.bucket];
  const std::array sources{&bucket.shard, &bucket.master, &first, &second};
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i]->defined()) piece.state[i] = sources[i]->borrow(piece.range, where_);
  }
  piece.gradient = gradients.owned(piece.bucket).borrow(piece.range, where_);
}

}  // namespace deepshard::zero
