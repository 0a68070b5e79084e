#include <ATen/TensorOperators.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/activation/recompute/state.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/features/verifier.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/gather_guard.h>
#include <torch/autograd.h>
#include <torch/optim/optimizer.h>

#include <cmath>

namespace deepshard::engine {
namespace {

using at::Tensor;

// The tolerances are fractions of a tensor's norm.
constexpr double kWideTolerance = 2e-3;
constexpr double kNarrowTolerance = 5e-2;
constexpr double kUpdateTolerance = 1e-2;
// Muon's iteration multiplies the smallest singular values by 485, and in 16 bits their errors too.
constexpr double kNarrowMuonTolerance = 0.25;
// A difference in the last bit grows, within a few layers, until the two passes round to 8 bits
// independently.
constexpr double kFp8GradientTolerance = 0.25;

double length(const Tensor& tensor) {
  return tensor.detach().to(at::kDouble).norm().item<double>();
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return torch_ext::element_bytes(a).equal(torch_ext::element_bytes(b));
}

bool is_narrow(std::optional<DataType> type) {
  return type.value_or(DataType::fp32) != DataType::fp32;
}

/// Lists the tensors that a forward pass may edit: the buffers and the parameters.
std::vector<std::pair<std::string, Tensor>> editable_tensors(const ModelView& model) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  const auto add = [&](std::string_view kind, const std::vector<ModelView::Tensor>& all) {
    for (const auto& item : all) {
      if (torch_ext::has_plain_storage(item.tensor))
        tensors.emplace_back(fmt::format("{} {}", kind, item.name), item.tensor);
    }
  };
  add("buffer", model.buffers());
  add("parameter", model.parameters());
  return tensors;
}

}  // namespace

Verifier::Verifier(ShardedModel& model, const Environment& environment, const Features& features,
                   const OptimizerFactory& make_client, const torch::optim::Optimizer* client)
    : model_(model),
      features_(features),
      client_(client),
      config_(environment.config),
      sequence_(environment.sequence),
      flat_(model.params()) {
  const PrecisionConfig& types = config_.precision;
  const bool narrow =
      config_.fp8.enabled || types.autocast || is_narrow(types.accumulation) ||
      is_narrow(types.communication) ||
      std::ranges::any_of(flat_.tensors(), [](const Tensor& t) { return t.element_size() < 4; });
  tolerance_ = narrow ? kNarrowTolerance : kWideTolerance;
  for (size_t i = 0; i < flat_.params().size(); ++i) {
    plains_.push_back({{},
                       {},
                       {},
                       PlainOptimizer(shard_group_of(i), flat_.params()[i].shard,
                                      flat_.buckets()[flat_.params()[i].bucket].uses_muon)});
  }
  if (!make_client) return;
  NamedTensors tensors;
  const std::vector<Tensor> values = masters();
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].defined())
      tensors.insert(flat_.params()[i].name(),
                     plains_[i].master = values[i].clone().requires_grad_());
  }
  plain_client_ = make_client(tensors);
  if (plain_client_.use_count() > 1)
    fail(
        "verify makes a second optimizer, and Options::optimizer has kept a pointer to it; keep "
        "none there, and use Engine::optimizer()");
}

void Verifier::run_plain(const std::function<Tensor()>& loss_of, double count, double loss_scale) {
  loss_.reset();
  run_reference([&] {
    Tensor loss;
    plain_forward([&] { loss = loss_of(); });
    if (count == 0) {
      const bool is_needed = model_.batch_norm() || flat_.mesh().expert().size() > 1;  // by others
      return plain_backward(is_needed ? loss : Tensor(), 0, loss_scale);
    }
    if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())
      fail("verify needs a function that returns a loss of one element, with gradients enabled");
    loss_ = loss.detach().clone();
    plain_backward(loss, count, loss_scale);
  });
}

void Verifier::plain_forward(const std::function<void()>& work) const {
  const at::Device where = flat_.device();
  const torch_ext::NoAutocastCacheGuard casts;
  const precision::MixedTypeGuard types(model_.batch_norm());
  const precision::AutocastGuard autocast(precision::autocast_type(config_.precision, where),
                                          where);
  const torch_ext::ContextGuard divided(
      [&](torch_ext::ExecutionContext& context) { context.sequence = sequence_; });
  ForwardOptions options{.trains = false};
  features_.call(&Feature::before_forward, options);
  std::optional<torch_ext::DispatchModeGuard> linear;
  if (options.linear_mode) linear.emplace(torch_ext::DispatchLevel::linear, options.linear_mode);
  work();
}

void Verifier::plain_backward(const Tensor& loss, double count, double loss_scale,
                              const Tensor& source) {
  const BackwardPassInfo pass{loss, count, loss_scale, true};
  features_.call(&Feature::before_backward, pass);
  if (!loss.defined() || !loss.requires_grad()) return features_.call(&Feature::after_backward);
  // The experts' gradients come with their weights, which must not overflow fp16.
  const Group& experts = flat_.mesh().expert();
  const int64_t most =
      comm::max_numbers<1>(experts, {static_cast<int64_t>(count)}, "verify: the counts")[0];
  const double unit = experts.size() == 1 ? 1 : std::max(1.0, static_cast<double>(most));
  std::vector<size_t> indices;
  std::vector<Tensor> leaves;
  for (size_t i = 0; i < plains_.size(); ++i) {
    if (!flat_.tensors()[i].requires_grad()) continue;
    indices.push_back(i);
    leaves.push_back(flat_.tensors()[i]);
  }
  if (source.defined()) leaves.push_back(source);
  const Tensor scaled = loss.to(precision::master_type(loss.scalar_type())) * loss_scale;
  const torch_ext::ContextGuard weighted(
      [&](torch_ext::ExecutionContext& context) { context.loss_weight = count / unit; });
  const precision::MixedTypeGuard types(model_.batch_norm());
  const auto gradients =
      torch::autograd::grad({scaled}, leaves, {}, false, false, /*allow_unused=*/true);
  features_.call(&Feature::after_backward);
  for (size_t i = 0; i < indices.size(); ++i) {
    const double weight = flat_.placement_of(indices[i]).is_expert_parallel() ? unit : count;
    if (!gradients[i].defined() || weight == 0) continue;
    const Tensor term =
        gradients[i].to_dense().to(precision::master_type(gradients[i].scalar_type())) *
        (weight / loss_scale);
    Tensor& sum = plains_[indices[i]].sum;
    sum = sum.defined() ? sum + term : term.contiguous();
  }
}

void Verifier::run_reference(const std::function<void()>& work) {
  const at::Device where = flat_.device();
  const auto tensors = editable_tensors(model_.view());
  std::vector<Tensor> places;
  std::vector<Tensor> before;  // undefined for a sharded parameter, as the pass gets a copy
  for (const auto& [name, tensor] : tensors) {
    places.push_back(tensor.variable_data());
    before.push_back(torch_ext::is_sharded(tensor) ? Tensor() : tensor.detach().clone());
  }

  const auto plainly = [&] {
    const torch_ext::GeneratorGuard generators(torch_ext::default_generators({&where, 1}));
    const torch_ext::ReferencePassGuard reference(torch_ext::current_cpu_options());
    const kernels::CpuOptionsGuard libtorch_kernels({});
    const activation::NoCheckpointGuard direct;
    const zero::GatherGuard other_engines(model_.gatherer(), true);
    work();
  };
  model_.gatherer().with_full(model_.buckets_of({}), false, [&] {
    activation::RecomputeState({model_.view().modes()}).run_with(plainly);
  });

  const at::NoGradGuard no_grad;
  after_forward_.clear();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    if (before[i].defined() && (name.starts_with("buffer") || !have_same_bits(tensor, before[i])))
      after_forward_.push_back({name, tensor, tensor.clone()});
    if (!torch_ext::Location(places[i]).holds(tensor)) tensor.set_data(places[i]);
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (before[i].defined() && !have_same_bits(places[i], before[i])) places[i].copy_(before[i]);
  }
}

void Verifier::check_forward(const Tensor& loss) { check_forward(loss, loss_); }

void Verifier::check_forward(const Tensor& loss, const Tensor& plain_loss) {
  for (const auto& [name, ours, plain] : std::exchange(after_forward_, {})) {
    if (have_same_bits(ours, plain)) continue;
    // A statistic may be all rounding error, as the mean of centred values is.
    compare(name, ours, plain, ours.is_floating_point() ? tolerance_ * (length(plain) + 1e-2) : 0);
  }
  if (plain_loss.defined() && plain_loss.isfinite().all().item<bool>())
    compare("the loss", loss, plain_loss, tolerance_ * (length(plain_loss) + 1e-2));
  conclude();
}

void Verifier::check_gradients(const HostStats& totals, const Update& update) {
  const bool skipped = update.skipped;
  const at::NoGradGuard no_grad;
  const Group& data = flat_.mesh().data_and_sequence();
  const std::vector<Tensor> sums =
      assemble([&](size_t bucket) { return model_.gradients().buckets().owned(bucket); });
  const std::vector<Tensor> values = masters();
  std::vector<int64_t> used(plains_.size());
  for (size_t i = 0; i < used.size(); ++i) used[i] = plains_[i].sum.defined() ? 1 : 0;
  data.all_reduce(at::from_blob(used.data(), {std::ssize(used)}, at::kLong),
                  {"verify: the used parameters"});

  for (const size_t i : flat_.tied())
    flat_.tied_group_of(i)->all_reduce(at::from_blob(&used[i], {1}, at::kLong),
                                       {"verify: a tied parameter's use"});

  for (size_t i = 0; i < plains_.size(); ++i) {
    Plain& plain = plains_[i];
    plain.gradient.reset();
    if (!values[i].defined()) continue;
    // The application may have edited the parameter since the last step.
    plain.master = plain.master.defined() ? plain.master.copy_(values[i]) : values[i].clone();
    if (used[i] == 0) continue;
    if (!plain.sum.defined()) plain.sum = at::zeros_like(values[i], at::MemoryFormat::Contiguous);
    flat_.placement_of(i)
        .zero_groups(flat_.mesh())
        .all.all_reduce(plain.sum, {"verify: the gradient of " + flat_.params()[i].name()});
    plain.sum.div_(totals.count);
    plain.gradient = sums[i].to(values[i].dtype()) / totals.divisor();
  }
  for (const size_t i : flat_.tied()) {
    if (plains_[i].sum.defined())
      flat_.tied_group_of(i)->all_reduce(plains_[i].sum, {"verify: a tied gradient"});
  }
  const double norm = full_norm(&Plain::sum);
  // Whether fp16 overflows depends on the order of the sums.
  const bool may_overflow = tolerance_ == kNarrowTolerance;
  for (size_t i = 0; i < plains_.size() && std::isfinite(norm) && !(skipped && may_overflow); ++i) {
    const Plain& plain = plains_[i];
    const std::string what = "the gradient of " + flat_.params()[i].name();
    if (plain.gradient.defined()) {
      // A gradient may be all rounding error, as that of a bias before a normalisation is.
      compare(what, plain.gradient, plain.sum,
              (config_.fp8.enabled ? kFp8GradientTolerance : tolerance_) *
                  std::max(length(plain.sum), tolerance_ * norm));
    } else if (sums[i].defined()) {
      compare(what, sums[i], at::zeros_like(sums[i]), 0);
    }
  }
  if (!skipped && std::isfinite(norm) &&
      !(std::abs(update.grad_norm - norm) <= tolerance_ * norm) && difference_.empty()) {
    difference_ =
        fmt::format("the gradient norm is {}, but {} in plain training", update.grad_norm, norm);
  }
  const PrecisionConfig& types = config_.precision;
  const bool sums_narrowly =
      types.accumulation ? is_narrow(types.accumulation) : types.bf16 || types.fp16;
  if (!difference_.empty() && sums_narrowly && config_.batch.accumulation > 1) {
    difference_ +=
        "; long sums lose that much in 16 bits, unless data_types.grad_accum_dtype is fp32";
  }
  for (Plain& plain : plains_) plain.sum.reset();
  conclude();
  if (skipped) ++step_;
}

void Verifier::check_update(std::span<const OptimizerConfig> options) {
  const at::NoGradGuard no_grad;
  std::vector<Tensor> before;
  before.reserve(plains_.size());
  for (const Plain& plain : plains_)
    before.push_back(plain.gradient.defined() ? plain.master.clone() : Tensor());
  const std::vector<Tensor> expected = plain_update(options);
  const std::vector<Tensor> actual = masters();
  model_.gatherer().with_full(model_.buckets_of({}), false, [&] {
    for (size_t i = 0; i < plains_.size(); ++i) {
      if (!actual[i].defined()) continue;
      const std::string& name = flat_.params()[i].name();
      const Tensor& param = flat_.tensors()[i];
      if (!before[i].defined() && plains_[i].master.defined()) {
        compare("parameter " + name + ", which has no gradient,", param,
                plains_[i].master.to(param.dtype()), 0);
      } else if (before[i].defined() && expected[i].isfinite().all().item<bool>()) {
        compare("the update of parameter " + name, actual[i] - before[i], expected[i] - before[i],
                update_tolerance(i) * length(expected[i] - before[i]) + 3e-7 * length(before[i]));
        compare("parameter " + name, param, actual[i].to(param.dtype()), 0);
      }
    }
  });
  for (Plain& plain : plains_) plain.gradient.reset();
  conclude();
  ++step_;
}

std::vector<Tensor> Verifier::plain_update(std::span<const OptimizerConfig> options) {
  const double norm = full_norm(&Plain::gradient);
  const double limit = config_.gradient_clipping;
  const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
  std::vector<Tensor> results(plains_.size());
  for (size_t i = 0; i < plains_.size(); ++i) {
    Plain& plain = plains_[i];
    const Tensor clipped = plain.gradient.defined() ? plain.gradient * clip : Tensor();
    if (plain_client_ && plain.master.defined())
      (results[i] = plain.master).mutable_grad() = clipped;
    if (!plain_client_ && clipped.defined())
      results[i] = plain.optimizer.step(plain.master, clipped, options[i]);
  }
  if (!plain_client_) return results;
  const auto& groups = client_->param_groups();
  for (size_t i = 0; i < groups.size(); ++i)
    plain_client_->param_groups().at(i).set_options(groups[i].options().clone());
  plain_client_->step();
  return results;
}

double Verifier::full_norm(Tensor Plain::* gradient) const {
  double squares = 0;
  for (size_t i = 0; i < plains_.size(); ++i) {
    if ((plains_[i].*gradient).defined() && !flat_.is_tied_copy(i))
      squares += std::pow(norm_across(plains_[i].*gradient, shard_group_of(i)), 2);
  }
  flat_.mesh().pipeline().all_reduce(at::from_blob(&squares, {1}, at::kDouble),
                                     {"verify: the norm"});
  return std::sqrt(squares);
}

double Verifier::update_tolerance(size_t param) const {
  const Tensor& tensor = flat_.tensors()[param];
  return flat_.buckets()[flat_.params()[param].bucket].uses_muon && !tensor.is_cpu() &&
                 tensor.element_size() < 4
             ? kNarrowMuonTolerance
             : kUpdateTolerance;
}

Group Verifier::shard_group_of(size_t param) const {
  return flat_.placement_of(param).shard_group(flat_.mesh());
}

std::vector<Tensor> Verifier::assemble(
    const std::function<storage::OffloadedTensor(size_t)>& owned) const {
  std::vector<Tensor> values(flat_.params().size());
  for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket) {
    if (flat_.buckets()[bucket].frozen) continue;
    const Tensor full = flat_.assemble(bucket, owned(bucket), "verify");
    for (const zero::Member& member : flat_.buckets()[bucket].layout.members)
      values[member.item] = flat_.params()[member.item].view_of(full);
  }
  return values;
}

std::vector<Tensor> Verifier::masters() const {
  return assemble([&](size_t bucket) { return flat_.master_weights(bucket); });
}

void Verifier::compare(const std::string& what, const Tensor& ours, const Tensor& plain,
                       double allowed) {
  if (!difference_.empty()) return;
  const double distance = ours.sizes() == plain.sizes()
                              ? length(ours.detach().to(at::kDouble) - plain.to(at::kDouble))
                              : INFINITY;
  if (distance <= allowed) return;
  difference_ = fmt::format("{} differs from plain training's by {:.3g}, against a norm of {:.3g}",
                            what, distance, length(plain));
}

void Verifier::conclude() {
  comm::fail_together(flat_.mesh().world(), [&] {
    if (!difference_.empty()) fail("verify: in step {}, {}", step_, difference_);
  });
}

}  // namespace deepshard::engine
