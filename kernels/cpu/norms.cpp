#include <ATen/ops/empty.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/zeros.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/norms.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace {
namespace norms {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

struct Backward {
  Tensor gradient;
  Tensor addend;  ///< may be undefined
  Tensor x;
  Tensor weight;  ///< in fp32, like the statistics
  Tensor means;   ///< undefined for an RMSNorm
  Tensor inverses;
};

/// Returns the gradients of the input, the weight and the bias. The last two are in fp32.
Three gradients_of(const Backward& in) {
  constexpr int64_t kRowsPerSum = 64;  // fixed, so that no sum depends on the threads
  const int64_t width = in.x.size(-1);
  const int64_t parts = (in.inverses.numel() + kRowsPerSum - 1) / kRowsPerSum;
  const Tensor of_x = blank_like(in.x);
  const Tensor sums = at::zeros({in.means.defined() ? 2 : 1, parts, width}, at::kFloat);
  with_row_kernels(in.x, [&]<class Element>(const auto& rows, Element) {
    parallel_parts(in.inverses.numel(), kRowsPerSum, [&](int64_t begin, int64_t end) {
      float* partial_sums = elements_of<float>(sums) + begin / kRowsPerSum * width;
      for (int64_t row = begin; row < end; ++row) {
        const auto row_of = [&](const Tensor& t) {
          return t.defined() ? elements_of<Element>(t) + row * width : nullptr;
        };
        const Moments moments{in.means.defined() ? elements_of<float>(in.means)[row] : 0,
                              elements_of<float>(in.inverses)[row]};
        (in.means.defined() ? rows.layer_norm_gradient : rows.rms_norm_gradient)(
            {row_of(in.gradient), row_of(in.x), elements_of<float>(in.weight), moments,
             row_of(in.addend), row_of(of_x), partial_sums, partial_sums + parts * width},
            width);
      }
    });
  });
  return {of_x, sums[0].sum(0), in.means.defined() ? sums[1].sum(0) : Tensor()};
}

/// As in LibTorch, the weight and the bias may be in fp32 for an input in bf16.
bool suits_layer_norm(const Tensor& x, c10::SymIntArrayRef shape, const Optional& weight,
                      const Optional& bias) {
  return uses_fused_kernels() && is_packed(x) && x.dim() > 0 && x.size(-1) >= kShortestRow &&
         shape.size() == 1 && shape[0] == x.size(-1) && weight && weight->defined() && bias &&
         bias->defined() && are_alike(*weight, *bias) && weight->dim() == 1 &&
         weight->size(0) == x.size(-1) && weight->element_size() >= x.element_size();
}

std::optional<Three> layer_norm(const Tensor& x, c10::SymIntArrayRef shape, const Optional& weight,
                                const Optional& bias, double epsilon) {
  if (!weight || !bias || !suits_layer_norm(x, shape, weight, bias)) return std::nullopt;
  const Tensor scales = weight->to(at::kFloat);
  const Tensor shifts = bias->to(at::kFloat);
  const int64_t width = x.size(-1);
  at::DimVector by_row(x.sizes());
  by_row.back() = 1;
  const Tensor out = blank_like(x);
  const Tensor means = at::empty(by_row, at::kFloat);
  const Tensor inverses = at::empty(by_row, at::kFloat);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    for_each_row(means.numel(), width, [&](int64_t row) {
      const Moments found =
          rows.layer_norm(elements_of<Element>(x) + row * width, elements_of<float>(scales),
                          elements_of<float>(shifts), static_cast<float>(epsilon),
                          elements_of<Element>(out) + row * width, width);
      elements_of<float>(means)[row] = found.mean;
      elements_of<float>(inverses)[row] = found.inverse_deviation;
    });
  });
  return Three{out, means.to(weight->dtype()), inverses.to(weight->dtype())};
}

std::optional<Three> layer_norm_backward(const Tensor& gradient, const Tensor& x,
                                         c10::SymIntArrayRef shape, const Tensor& mean,
                                         const Tensor& inverse, const Optional& weight,
                                         const Optional& bias, std::array<bool, 3> wanted) {
  if (!weight || !suits_layer_norm(x, shape, weight, bias) || !are_alike(gradient, x) ||
      !are_alike(mean, inverse) || mean.dtype() != weight->dtype() ||
      mean.numel() * x.size(-1) != x.numel())
    return std::nullopt;
  const auto [of_x, of_weight, of_bias] = gradients_of(
      {gradient, {}, x, weight->to(at::kFloat), mean.to(at::kFloat), inverse.to(at::kFloat)});
  return Three{wanted[0] ? of_x : Tensor(), wanted[1] ? of_weight.to(weight->dtype()) : Tensor(),
               wanted[2] ? of_bias.to(weight->dtype()) : Tensor()};
}

Tensor gains_of(const Tensor& weight, bool adds_one) {
  const Tensor wide = weight.to(at::kFloat).contiguous();
  return adds_one ? wide.add(1) : wide;
}

}  // namespace norms
}  // namespace

void install_layer_norm() {
  torch_ext::override_forward_on_cpu<at::_ops::native_layer_norm, norms::layer_norm>();
  torch_ext::override_on_cpu<at::_ops::native_layer_norm_backward>(norms::layer_norm_backward);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> rms_norm(const at::Tensor& x,
                                                        const std::optional<at::Tensor>& residual,
                                                        const at::Tensor& weight, double epsilon,
                                                        bool adds_one) {
  const at::Tensor input = x.contiguous();
  const at::Tensor addend = residual ? residual->contiguous() : at::Tensor();
  const at::Tensor gains = norms::gains_of(weight, adds_one);
  const int64_t width = x.size(-1);
  const at::Tensor out = blank_like(x);
  const at::Tensor sum = residual ? blank_like(x) : at::empty({0}, x.options());
  const at::Tensor inverses = at::empty({x.numel() / width}, at::kFloat);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    for_each_row(inverses.numel(), width, [&](int64_t row) {
      const auto row_of = [&](const at::Tensor& t) {
        return elements_of<Element>(t) + row * width;
      };
      if (residual) rows.add(row_of(input), row_of(addend), row_of(sum), width);
      elements_of<float>(inverses)[row] =
          rows.rms_norm(row_of(residual ? sum : input), elements_of<float>(gains),
                        static_cast<float>(epsilon), row_of(out), width);
    });
  });
  return {out, sum, inverses};
}

std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& gradient,
                                                     const std::optional<at::Tensor>& addend,
                                                     const at::Tensor& x, const at::Tensor& weight,
                                                     const at::Tensor& inverses, bool adds_one) {
  const auto [of_x, of_weight, no_bias] =
      norms::gradients_of({gradient.contiguous(),
                           addend ? addend->contiguous() : at::Tensor(),
                           x.contiguous(),
                           norms::gains_of(weight, adds_one),
                           {},
                           inverses});
  return {of_x, of_weight.to(weight.dtype())};
}

}  // namespace deepshard::kernels::cpu
