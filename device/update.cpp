#include <ATen/TensorOperators.h>
#include <deepshard/device/cpu/parallel.h>
#include <deepshard/device/cpu/processor.h>
#include <deepshard/device/sum.h>
#include <deepshard/device/update.h>

namespace deepshard::device {
namespace {

constexpr int64_t kUpdatePiece = int64_t{128} * 1024;

struct TensorMath {
  using Value = at::Tensor;
  static at::Tensor sqrt(const at::Tensor& x) { return x.sqrt(); }
  static at::Tensor sign(const at::Tensor& x) { return x.sign(); }
};

template <Rule R>
LambSquares update_with_operators(const UpdateOperands& all, const Segment& piece) {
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
  if constexpr (R != Rule::lamb_measure) return {};
  const auto squares = [](const at::Tensor& t) {
    return t.to(at::kDouble).square().sum().item<double>();
  };
  return {squares(w), squares(g)};
}

Coefficients<float> to_float(const Coefficients<double>& c) {
  const auto f = [](double value) { return static_cast<float>(value); };
  return {f(c.gradient_scale), f(c.l2),    f(c.keep),       f(c.rate), f(c.beta1),      f(c.gain1),
          f(c.beta2),          f(c.gain2), f(c.root_scale), f(c.eps),  f(c.eps_inside), c.nesterov};
}

LambSquares update_with_kernel(Rule rule, const UpdateOperands& all, const Segment& piece) {
  const auto floats = [](const at::Tensor& t) {
    return t.defined() ? t.mutable_data_ptr<float>() : nullptr;
  };
  const bool mixed = all.master.defined();
  const cpu::UpdateTask task{
      rule,
      to_float(piece.coefficients),
      floats(mixed ? all.master : all.weights),
      mixed ? static_cast<uint16_t*>(all.weights.mutable_data_ptr()) : nullptr,
      all.gradient.const_data_ptr(),
      all.gradient.scalar_type() == at::kBFloat16,
      floats(all.first),
      floats(all.second)};
  return cpu::kernels().update(task, piece.begin, piece.end);
}

}  // namespace

std::vector<LambSquares> update(Rule rule, const UpdateOperands& operands,
                                std::span<const Segment> segments, bool fused) {
  // Pieces share the work among threads, and bound the operators' temporaries.
  const int64_t longest = operands.weights.is_cpu() ? kUpdatePiece : 128 * kUpdatePiece;
  std::vector<Segment> pieces;
  std::vector<size_t> owners;
  for (size_t i = 0; i < segments.size(); ++i) {
    for (int64_t at = segments[i].begin; at < segments[i].end; at += longest) {
      pieces.push_back({at, std::min(at + longest, segments[i].end), segments[i].coefficients});
      owners.push_back(i);
    }
  }

  std::vector<LambSquares> partial(pieces.size());
  if (fused && fits_cpu_kernels(operands.weights) && fits_cpu_kernels(operands.gradient)) {
    cpu::parallel_for(std::ssize(pieces), [&](int64_t i) {
      partial[i] = update_with_kernel(rule, operands, pieces[i]);
    });
  } else {
    for (size_t i = 0; i < pieces.size(); ++i) {
      partial[i] =
          with_rule(rule, [&]<Rule R>() { return update_with_operators<R>(operands, pieces[i]); });
    }
  }

  std::vector<LambSquares> sums(segments.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    sums[owners[i]].weight += partial[i].weight;
    sums[owners[i]].direction += partial[i].direction;
  }
  return sums;
}

int moments_of(Rule rule) {
  return with_rule(rule, []<Rule R>() { return kMoments<R>; });
}

}  // namespace deepshard::device
