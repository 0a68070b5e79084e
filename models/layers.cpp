#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <deepshard/models/layers.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <cmath>

namespace deepshard::models {
namespace {

using Layout = parallel::ParallelLinear::Layout;

Layout layout_of(const LinearShape& shape, bool transposed) {
  Layout layout{shape.writes_residual ? Layout::inputs : Layout::outputs, transposed};
  if (std::ranges::count(shape.outputs, shape.outputs[0]) == std::ssize(shape.outputs)) {
    layout.pieces = std::ssize(shape.outputs);
  } else {
    layout.sections = shape.outputs;
  }
  return layout;
}

at::Tensor shared_among(const Group* ranks, const at::Tensor& param) {
  return ranks != nullptr ? parallel::share(param, *ranks) : param;
}

at::Tensor initial_weight(const DecoderConfig& c, const LinearShape& shape) {
  const int64_t outputs = c10::sum_integers(shape.outputs);
  const bool shrinks = shape.writes_residual && c.training.shrinks_residual_weights;
  const double deviation = c.training.initializer_range / (shrinks ? std::sqrt(2 * c.layers()) : 1);
  return (c.transposed ? random_matrix(shape.inputs, outputs, deviation)
                       : random_matrix(outputs, shape.inputs, deviation))
      .requires_grad_();
}

}  // namespace

Projection::Projection(const DecoderConfig& c, const LinearShape& shape, const LoraConfig* lora,
                       const Group& ranks)
    : ParallelLinear(initial_weight(c, shape),
                     shape.has_bias ? at::zeros({c10::sum_integers(shape.outputs)}).requires_grad_()
                                    : at::Tensor(),
                     ranks, layout_of(shape, c.transposed)),
      is_input_split_(shape.writes_residual) {
  if (lora == nullptr) return;
  lora_scale_ = lora->scale();
  lora_dropout_ = lora->dropout;
  // As in PEFT, A starts as a torch.nn.Linear does, and B at 0.
  const double bound = 1 / std::sqrt(shape.inputs);
  const at::Tensor a = at::empty({lora->rank, shape.inputs}, at::kFloat).uniform_(-bound, bound);
  const at::Tensor b = at::zeros({c10::sum_integers(shape.outputs), lora->rank}, at::kFloat);
  const bool splits_a = is_input_split_;
  lora_split_ = register_module(
      splits_a ? "lora_A" : "lora_B",
      std::make_shared<ParallelLinear>((splits_a ? a : b).requires_grad_(), at::Tensor(), ranks,
                                       layout_of(shape, false)));
  lora_replicated_ = register_module(splits_a ? "lora_B" : "lora_A",
                                     std::make_shared<Replicated>(splits_a ? b : a));
}

at::Tensor Projection::lora_term(const at::Tensor& input, bool is_local) {
  if (!lora_split_) return {};
  at::Tensor x = input;
  if (lora_dropout_ > 0 && is_training()) {
    std::optional<parallel::ShardRandomness> per_rank_rng;
    if (is_input_split_) per_rank_rng.emplace(group(), x.device());
    x = at::dropout(x, lora_dropout_, true);
  }
  // The matrices are too thin to gain from FP8.
  const torch_ext::DispatchModeGuard no_fp8(torch_ext::DispatchLevel::linear, nullptr);
  const at::Tensor& replicated = lora_replicated_->weight;
  if (is_local)
    return lora_split_->multiply(parallel::gather_and_share(
        at::linear(x, parallel::share(replicated, group())) * lora_scale_, group()));
  if (!is_input_split_) return lora_split_->forward(at::linear(x, replicated) * lora_scale_);
  return at::linear(at::linear(x, lora_split_->weight) * lora_scale_,
                    parallel::share(replicated, group()));
}

Norm::Norm(const DecoderConfig& c, int64_t width)
    : weight(register_parameter(
          "weight", at::full({width}, c.norm == NormKind::rms_from_zero ? 0 : 1, at::kFloat))),
      kind(c.norm),
      epsilon(c.norm_epsilon) {
  if (kind == NormKind::layer) bias = register_parameter("bias", at::zeros({width}));
}

at::Tensor Norm::forward(const at::Tensor& x, const Group* ranks) const {
  const at::Tensor gain = shared_among(ranks, weight);
  if (kind == NormKind::layer)
    return at::layer_norm(x, weight.sizes(), gain, shared_among(ranks, bias), epsilon);
  return kernels::rms_norm(x, {}, {gain, epsilon, kind == NormKind::rms_from_zero}).output;
}

kernels::Normed Norm::of_sum(const at::Tensor& x, const at::Tensor& residual,
                             const Group* ranks) const {
  if (kind != NormKind::layer)
    return kernels::rms_norm(
        x, residual, {shared_among(ranks, weight), epsilon, kind == NormKind::rms_from_zero});
  const at::Tensor sum = residual + x;
  return {sum, forward(sum, ranks)};
}

SplitRmsNorm::SplitRmsNorm(int64_t width, double epsilon, const Group& ranks)
    : SplitModule(ranks),
      weight_(register_split("weight", at::ones({width}), {})),
      epsilon_(epsilon) {}

at::Tensor SplitRmsNorm::forward(const at::Tensor& x) const {
  const at::Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  const at::Tensor mean = parallel::sum(wide.square().mean(-1, true), group()) / group().size();
  return (wide * parallel::share((mean + epsilon_).rsqrt(), group()) * weight_.to(wide.dtype()))
      .to(x.dtype());
}

PositionEmbedding::PositionEmbedding(const at::Tensor& table, double its_dropout)
    : weight(register_parameter("weight", table)), dropout(its_dropout) {}

at::Tensor PositionEmbedding::forward(const at::Tensor& x, const at::Tensor& positions) const {
  return at::dropout(x + at::embedding(weight, positions), dropout, is_training());
}

}  // namespace deepshard::models
