#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <deepshard/common/fail.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/optim/fused_optimizer.h>

#include <algorithm>
#include <cmath>

namespace deepshard::zero {
namespace {

using kernels::Rule;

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
    case OptimizerType::muon:  // for the parameters that it leaves to Adam
      break;
  }
  return Rule::adam;
}

}  // namespace

/// Covers a part of one bucket's owned range.
struct FusedOptimizer::Piece {
  size_t bucket;
  Range range;
  std::shared_ptr<storage::StagedView> gradient{};
  /// These are the parameters, the master weights and the two moments. Each may be null.
  std::array<std::shared_ptr<storage::StagedView>, 4> state{};
};

FusedOptimizer::FusedOptimizer(const FlatParams& params, const OptimizerConfig& kind,
                               const Config& config, storage::OffloadAllocator& allocator)
    : flat_(params),
      allocator_(allocator),
      config_(kind),
      fused_(config.cpu.fused_kernels),
      piece_size_(std::max(kAlignment, config.zero.sub_group_size / kAlignment * kAlignment)),
      where_(allocator.offloads(params.device()) ? at::kCPU : params.device()),
      rule_(rule_for(config_)),
      steps_(params.params().size()),
      moments_(params.buckets().size()) {
  if (allocator.offloads(params.device()) ||
      config.zero.offload_param.device == OffloadDevice::nvme) {
    piece_size_ = std::min(piece_size_, kLargestOffloadedPiece);
  }
  for (size_t bucket = 0; bucket < moments_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].frozen) unfreeze(bucket);
  }
  if (rule_ != Rule::lamb_apply) return;
  counted_ = at::ones({std::ssize(steps_), 1}, at::kDouble);
  for (size_t param = 0; param < steps_.size() && flat_.mesh().tensor().rank() != 0; ++param) {
    if (!flat_.placement_of(param).is_tensor_parallel())
      counted_.mutable_data_ptr<double>()[param] = 0;
  }
  counted_ = counted_.to(where_);
}

void FusedOptimizer::unfreeze(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  if (record.uses_muon) return;
  const at::TensorOptions options = record.options.dtype(
      precision::master_type(c10::typeMetaToScalarType(record.options.dtype())));
  for (int i = 0; i < kernels::moments_of(rule_); ++i)
    moments_[bucket][i] = allocator_.zeros(record.owned.size(), options, MemoryKind::optimizer);
  if (rule_ == Rule::adagrad && config_.initial_accumulator_value != 0) {
    moments_[bucket][0].write(
        at::full({record.owned.size()}, config_.initial_accumulator_value, options));
  }
}

std::string_view FusedOptimizer::family() const {
  if (config_.type == OptimizerType::sgd) return "SGD";
  return rule_ == Rule::adam      ? "Adam"
         : rule_ == Rule::adagrad ? "Adagrad"
         : rule_ == Rule::lion    ? "Lion"
                                  : "Lamb";
}

std::vector<FusedOptimizer::Moment> FusedOptimizer::moments(size_t bucket) const {
  const auto& [first, second] = moments_[bucket];
  if (!first.defined()) return {};
  if (rule_ == Rule::adagrad) return {{"sum", config_.initial_accumulator_value, first}};
  if (second.defined()) return {{"exp_avg", 0, first}, {"exp_avg_sq", 0, second}};
  return {{rule_ == Rule::lion ? "exp_avg" : "momentum_buffer", 0, first}};
}

bool FusedOptimizer::supports_device_skip() const {
  return fused_ && device::accelerator_of(where_) != nullptr &&
         std::ranges::all_of(flat_.buckets(), [](const Bucket& bucket) {
           return bucket.frozen || kernels::element_type(bucket.shard.type());
         });
}

void FusedOptimizer::undo_step_count(const std::vector<bool>& used) {
  for (size_t param = 0; param < steps_.size(); ++param) steps_[param] -= used[param] ? 1 : 0;
}

OptimizerState FusedOptimizer::state() {
  OptimizerState state{std::vector<OptimizerState::OfParam>(steps_.size())};
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Param& param = flat_.params()[i];
    state.params[i].steps = steps_[i];
    for (const Moment& moment : moments(param.bucket))
      state.params[i].moments.push_back(
          {moment.name, moment.values,
           param.range.begin - flat_.buckets()[param.bucket].owned.begin});
  }
  return state;
}

void FusedOptimizer::load_state(const OptimizerStateReader& saved) {
  for (size_t index = 0; index < moments_.size(); ++index) {
    const Bucket& bucket = flat_.buckets()[index];
    if (!bucket.shard.defined()) continue;
    for (const Moment& moment : moments(index)) {
      const at::Tensor owned =
          at::full({bucket.owned.size()}, moment.initial, moment.values.type());
      for (const auto& [param, range] : bucket.layout.members) {
        if (std::ranges::count(saved.moments(param), moment.name) == 0) continue;
        const Range here = clip(range, bucket.owned);
        owned.slice(0, here.begin, here.end).copy_(saved.read(param, moment.name));
      }
      moment.values.write(owned);
    }
    for (const Member& member : bucket.layout.members)
      steps_[member.item] = saved.steps(member.item);
  }
}

void FusedOptimizer::step(const OptimizerStep& step) {
  const auto& [gradients, used, options, gradient_scale, decision] = step;
  Plan plan(steps_.size());
  for (size_t param = 0; param < plan.size(); ++param) {
    if (!used[param]) continue;
    ++steps_[param];
    plan[param].emplace(coefficients(param, options[param])).gradient_scale = gradient_scale;
  }
  run(rule_, gradients, plan,
      {decision,
       rule_ == Rule::lamb_apply ? trust_ratios(gradients, plan, decision) : at::Tensor(),
       {}});
}

kernels::Coefficients<double> FusedOptimizer::coefficients(size_t param,
                                                           const OptimizerConfig& options) const {
  const auto step = static_cast<double>(steps_[param]);
  const double decay = options.weight_decay;
  const double lr = options.lr;
  kernels::Coefficients<double> c{.l2 = decay, .rate = lr, .eps = options.eps};
  if (options.type == OptimizerType::sgd) {
    if (rule_ == Rule::sgd && options.momentum != 0)
      fail(
          "SGD had no momentum when the engine was created, and now has {}; give it momentum from "
          "the start",
          options.momentum);
    c.beta1 = options.momentum;
    c.gain1 = steps_[param] == 1 || options.momentum == 0 ? 1 : 1 - options.dampening;
    c.nesterov = options.nesterov;
    return c;
  }
  if (options.type == OptimizerType::adagrad) {
    c.rate = lr / (1 + (step - 1) * options.lr_decay);
    return c;
  }
  c.beta1 = options.beta1;
  c.gain1 = 1 - options.beta1;
  c.beta2 = options.beta2;
  c.gain2 = 1 - options.beta2;
  const bool lamb = options.type == OptimizerType::lamb;
  if (!lamb && (options.type != OptimizerType::adam || options.adam_w_mode)) {
    c.l2 = 0;
    c.keep = 1 - lr * decay;
  }
  if (options.type != OptimizerType::lion && options.bias_correction) {
    c.root_scale = 1 / std::sqrt(1 - std::pow(options.beta2, step));
    c.rate = lr / (1 - std::pow(options.beta1, step)) / (lamb ? c.root_scale : 1);
  }
  if (lamb && options.eps_inside_sqrt) std::swap(c.eps, c.eps_inside);
  return c;
}

/// LAMB needs the norm of each full parameter, though the parameter may straddle several ranks'
/// chunks, or be split by tensor parallelism.
at::Tensor FusedOptimizer::trust_ratios(const GradBuckets& gradients, const Plan& plan,
                                        const at::Tensor& decision) {
  const at::Tensor sums = at::zeros({std::ssize(plan), 2}, counted_.options());
  run(Rule::lamb_measure, gradients, plan, {decision, {}, sums});
  sums.mul_(counted_);
  const Mesh& mesh = flat_.mesh();
  if (mesh.expert().size() > 1) {
    mesh.data_and_sequence().all_reduce(sums, {"step: LAMB's norms"});  // copies cancel in a ratio
  } else if (flat_.sharded()) {
    mesh.shard().all_reduce(sums, {"step: LAMB's norms"});
  }
  mesh.tensor().all_reduce(sums, {"step: LAMB's norms"});
  return sums.select(1, 0)
      .div(sums.select(1, 1))
      .sqrt_()
      .clamp_(config_.min_coeff, config_.max_coeff)
      .masked_fill_(sums.eq(0).any(1), 1);
}

/// While one piece is computed, the next is being read and the previous one written.
void FusedOptimizer::run(Rule rule, const GradBuckets& gradients, const Plan& plan,
                         const kernels::DeviceStepState& device_state) {
  std::vector<Piece> pieces = cut(plan);
  const auto finish_writes = [](Piece& piece) {
    for (auto& view : piece.state) {
      if (view) std::exchange(view, nullptr)->finish();
    }
  };
  if (!pieces.empty()) fetch(pieces.front(), gradients);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i + 1 < pieces.size()) fetch(pieces[i + 1], gradients);
    Piece& piece = pieces[i];
    const Bucket& bucket = flat_.buckets()[piece.bucket];
    const Range window{bucket.owned.begin + piece.range.begin,
                       bucket.owned.begin + piece.range.end};
    std::vector<kernels::Segment> segments;
    for (const auto& [param, range] : bucket.layout.members) {
      const auto& planned = plan[param];
      const Range mine = clip(range, window);
      if (planned && mine.size() > 0)
        segments.push_back({mine.begin, mine.end, *planned, static_cast<int64_t>(param)});
    }
    const auto get = [&](size_t slot) {
      return piece.state[slot] ? piece.state[slot]->get() : at::Tensor();
    };
    kernels::update(rule, {get(0), get(1), piece.gradient->get(), get(2), get(3)}, segments,
                    device_state, fused_);
    piece.gradient.reset();
    for (const auto& view : piece.state) {
      if (view) view->write_back();
    }
    if (i > 0) finish_writes(pieces[i - 1]);
  }
  if (!pieces.empty()) finish_writes(pieces.back());
}

std::vector<FusedOptimizer::Piece> FusedOptimizer::cut(const Plan& plan) const {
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

void FusedOptimizer::fetch(Piece& piece, const GradBuckets& gradients) const {
  const Bucket& bucket = flat_.buckets()[piece.bucket];
  const auto& [first, second] = moments_[piece.bucket];
  const std::array sources{&bucket.shard, &bucket.master, &first, &second};
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i]->defined()) piece.state[i] = sources[i]->fetch(piece.range, where_);
  }
  piece.gradient = gradients.owned(piece.bucket).fetch(piece.range, where_);
}

}  // namespace deepshard::zero
