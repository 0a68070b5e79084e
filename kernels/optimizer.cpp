#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/kernels/optimizer.h>
#include <deepshard/kernels/reduce.h>

namespace deepshard::kernels {
namespace {

constexpr int64_t kUpdatePiece = int64_t{128} * 1024;

struct TensorMath {
  using Value = at::Tensor;
  static at::Tensor sqrt(const at::Tensor& x) { return x.sqrt(); }
  static at::Tensor sign(const at::Tensor& x) { return x.sign(); }
};

template <Rule R>
void update_with_operators(const UpdateOperands& all, const Segment& piece,
                           const at::Tensor& sums) {
  const auto part = [&](const at::Tensor& t) {
    return t.defined() ? t.slice(0, piece.begin, piece.end) : t;
  };
  const at::Tensor weights = part(all.weights);
  const at::Tensor master = part(all.master);
  at::Tensor w = master.defined() ? master.where(master.to(weights.dtype()).eq(weights),
                                                 weights.to(master.dtype()))
                                  : weights;
  at::Tensor g = part(all.gradient).to(w.dtype());
  at::Tensor first = part(all.first);
  at::Tensor second = part(all.second);
  apply_rule<R, TensorMath>(piece.coefficients, w, g, first, second);
  weights.copy_(w);
  if (master.defined()) master.copy_(w);
  if constexpr (kMoments<R> > 0) part(all.first).copy_(first);
  if constexpr (kMoments<R> > 1) part(all.second).copy_(second);
  const auto squares = [](const at::Tensor& t) { return t.to(at::kDouble).square().sum(); };
  if (R == Rule::lamb_measure && sums.defined())
    sums[piece.weight].add_(at::stack({squares(w), squares(g)}));
}

Coefficients<float> to_float(const Coefficients<double>& c) {
  const auto f = [](double value) { return static_cast<float>(value); };
  return {f(c.gradient_scale), f(c.l2),    f(c.keep),       f(c.rate), f(c.beta1),      f(c.gain1),
          f(c.beta2),          f(c.gain2), f(c.root_scale), f(c.eps),  f(c.eps_inside), c.nesterov};
}

template <class Element>
Element* address(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<Element*>(tensor.mutable_data_ptr()) : nullptr;
}

LambSquares update_on_cpu(Rule rule, const UpdateOperands& all, const Segment& piece) {
  const bool mixed = all.master.defined();
  const cpu::UpdateTask task{rule,
                             to_float(piece.coefficients),
                             address<float>(mixed ? all.master : all.weights),
                             mixed ? all.weights.mutable_data_ptr() : nullptr,
                             all.gradient.const_data_ptr(),
                             all.gradient.scalar_type() == at::kBFloat16,
                             address<float>(all.first),
                             address<float>(all.second)};
  return cpu::kernels().update(task, piece.begin, piece.end);
}

/// Updates up to kMostSegments segments in one launch.
void update_on_accelerator(Rule rule, const UpdateOperands& all, std::span<const Segment> segments,
                           const DeviceStepState& device_state) {
  gpu::Update task{rule,
                   address<float>(all.master.defined() ? all.master : all.weights),
                   all.weights.mutable_data_ptr(),
                   element_type_of(all.weights),
                   all.gradient.const_data_ptr(),
                   element_type_of(all.gradient),
                   address<float>(all.first),
                   address<float>(all.second),
                   address<StepDecision>(device_state.decision),
                   nullptr,
                   {}};
  const double* const trust = address<double>(device_state.trust);
  int64_t blocks = 0;
  for (size_t i = 0; i < segments.size(); ++i) {
    const auto& [begin, end, coefficients, weight] = segments[i];
    blocks += gpu::blocks_for(end - begin);
    task.segments[i] = {begin, end, blocks, trust != nullptr ? trust + weight : nullptr,
                        to_float(coefficients)};
  }
  at::Tensor partial;
  if (rule == Rule::lamb_measure)
    partial = at::empty({blocks, 2}, all.weights.options().dtype(at::kDouble));
  task.sums = address<LambSquares>(partial);
  launch(task, blocks,
         {{all.gradient, device_state.decision, device_state.trust},
          {all.weights, all.master, all.first, all.second, partial}});
  for (size_t i = 0; partial.defined() && device_state.sums.defined() && i < segments.size(); ++i) {
    const int64_t first = i == 0 ? 0 : task.segments[i - 1].end_block;
    device_state.sums[segments[i].weight].add_(
        partial.slice(0, first, task.segments[i].end_block).sum(0));
  }
}

/// Cuts the segments into pieces, which spread the work over the threads, and bound the operators'
/// temporaries.
std::vector<Segment> cut_segments(std::span<const Segment> segments, int64_t longest,
                                  const at::Tensor& trust) {
  const at::Tensor factors = trust.defined() ? trust.cpu() : trust;
  std::vector<Segment> pieces;
  for (Segment piece : segments) {
    if (factors.defined())
      piece.coefficients.rate *= factors.const_data_ptr<double>()[piece.weight];
    for (const int64_t end = piece.end; piece.begin < end; piece.begin = piece.end) {
      piece.end = std::min(piece.begin + longest, end);
      pieces.push_back(piece);
    }
  }
  return pieces;
}

}  // namespace

void update(Rule rule, const UpdateOperands& operands, std::span<const Segment> segments,
            const DeviceStepState& device_state, bool fused) {
  if (fused && fits_accelerator(operands.weights) && fits_accelerator(operands.gradient)) {
    for (size_t at = 0; at < segments.size(); at += gpu::Update::kMostSegments) {
      const size_t count = std::min<size_t>(gpu::Update::kMostSegments, segments.size() - at);
      update_on_accelerator(rule, operands, segments.subspan(at, count), device_state);
    }
    return;
  }
  TORCH_INTERNAL_ASSERT(!device_state.decision.defined());
  const std::vector<Segment> pieces = cut_segments(
      segments, operands.weights.is_cpu() ? kUpdatePiece : 128 * kUpdatePiece, device_state.trust);
  if (!fused || !fits_cpu_kernels(operands.weights) || !fits_cpu_kernels(operands.gradient)) {
    for (const Segment& piece : pieces)
      with_rule(rule,
                [&]<Rule R>() { update_with_operators<R>(operands, piece, device_state.sums); });
    return;
  }
  std::vector<LambSquares> partial(pieces.size());
  cpu::parallel_for(std::ssize(pieces),
                    [&](int64_t i) { partial[i] = update_on_cpu(rule, operands, pieces[i]); });
  auto* const sums = address<LambSquares>(device_state.sums);
  for (size_t i = 0; sums != nullptr && i < pieces.size(); ++i) {
    sums[pieces[i].weight].weight += partial[i].weight;
    sums[pieces[i].weight].direction += partial[i].direction;
  }
}

at::Tensor decide_step_on_device(const ClipOptions& rule, const at::Tensor& squares,
                                 const at::Tensor& faults) {
  at::Tensor decision = at::empty({sizeof(StepDecision) / sizeof(double)}, squares.options());
  launch(gpu::DecideStep{rule, address<double>(squares), address<double>(faults),
                         address<StepDecision>(decision)},
         1, {{squares, faults}, {decision}});
  return decision;
}

int moments_of(Rule rule) {
  return with_rule(rule, []<Rule R>() { return kMoments<R>; });
}

}  // namespace deepshard::kernels
