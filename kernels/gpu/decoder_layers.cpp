#include <ATen/ops/empty.h>
#include <deepshard/kernels/gpu/decoder_layers.h>
#include <deepshard/kernels/gpu/launch.h>

namespace deepshard::kernels::gpu {
namespace {

using at::Tensor;

const void* address_of(const Tensor& t) { return t.defined() ? t.const_data_ptr() : nullptr; }

Tensor contiguous_or_none(const std::optional<Tensor>& t) { return t ? t->contiguous() : Tensor(); }

NormRows describe_rows(const Tensor& x, const Tensor& weight, bool adds_one,
                       const Tensor& inverses) {
  return {element_type_of(x), x.size(-1),
          x.const_data_ptr(), weight.const_data_ptr(),
          adds_one,           const_cast<float*>(inverses.const_data_ptr<float>())};
}

/// `gradient` is undefined in the forward pass, and `of_up` then too.
std::tuple<Tensor, Tensor> launch_gated(bool is_silu, std::array<Tensor, 3> matrices) {
  std::array<Strided, 3> inputs{};
  for (size_t i = 0; i < matrices.size() && matrices[i].defined(); ++i) {
    if (matrices[i].stride(1) != 1) matrices[i] = matrices[i].contiguous();
    inputs[i] = {matrices[i].const_data_ptr(), matrices[i].stride(0)};
  }
  const auto& [x, up, gradient] = matrices;
  const Tensor out = at::empty(x.sizes(), x.options());
  const Tensor of_up = gradient.defined() ? at::empty(x.sizes(), x.options()) : Tensor();
  launch(Gated{element_type_of(x), is_silu, x.size(1), inputs[0], inputs[1], inputs[2],
               out.mutable_data_ptr(), of_up.defined() ? of_up.mutable_data_ptr() : nullptr},
         x.size(0) * blocks_for(x.size(1)), {{x, up, gradient}, {out, of_up}});
  return {out, of_up};
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> rms_norm(const Tensor& x, const std::optional<Tensor>& residual,
                                            const Tensor& weight, double epsilon, bool adds_one) {
  const Tensor input = x.contiguous();
  const Tensor addend = contiguous_or_none(residual);
  const Tensor gains = weight.contiguous();
  const Tensor out = at::empty(x.sizes(), x.options());
  const Tensor sum = residual ? at::empty(x.sizes(), x.options()) : at::empty({0}, x.options());
  const Tensor inverses = at::empty({x.numel() / x.size(-1)}, x.options().dtype(at::kFloat));
  launch(Normalize{describe_rows(input, gains, adds_one, inverses), static_cast<float>(epsilon),
                   address_of(addend), sum.mutable_data_ptr(), out.mutable_data_ptr()},
         inverses.numel(), {{input, addend, gains}, {out, sum, inverses}});
  return {out, sum, inverses};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& gradient,
                                             const std::optional<Tensor>& addend, const Tensor& x,
                                             const Tensor& weight, const Tensor& inverses,
                                             bool adds_one) {
  const Tensor input = x.contiguous();
  const Tensor given = gradient.contiguous();
  const Tensor added = contiguous_or_none(addend);
  const Tensor gains = weight.contiguous();
  const NormRows rows = describe_rows(input, gains, adds_one, inverses);
  const int64_t count = inverses.numel();
  const Tensor of_x = at::empty(x.sizes(), x.options());
  launch(
      NormInputGradient{rows, given.const_data_ptr(), address_of(added), of_x.mutable_data_ptr()},
      count, {{input, given, added, gains, inverses}, {of_x}});
  const Tensor sums =
      at::empty({(count + NormWeightGradient::kRows - 1) / NormWeightGradient::kRows, rows.width},
                inverses.options());
  launch(NormWeightGradient{rows, count, given.const_data_ptr(), sums.mutable_data_ptr<float>()},
         sums.size(0) * ((rows.width + kThreads - 1) / kThreads),
         {{input, given, inverses}, {sums}});
  return {of_x, sums.sum(0).to(weight.dtype())};
}

void rotate(const Tensor& x, const Tensor& angles, bool transposed, const Tensor& out) {
  launch(Rotate{element_type_of(x), x.size(2), static_cast<int>(x.size(1)),
                static_cast<int>(x.size(3)), x.const_data_ptr(), x.stride(0), x.stride(1),
                x.stride(2), angles.const_data_ptr(), angles[1].const_data_ptr(), angles.stride(1),
                transposed, out.mutable_data_ptr()},
         x.size(0) * x.size(2), {{x, angles}, {out}});
}

Tensor gated(bool is_silu, const Tensor& x, const Tensor& up) {
  return std::get<0>(launch_gated(is_silu, {x, up, Tensor()}));
}

std::tuple<Tensor, Tensor> gated_backward(bool is_silu, const Tensor& gradient, const Tensor& x,
                                          const Tensor& up) {
  return launch_gated(is_silu, {x, up, gradient});
}

}  // namespace deepshard::kernels::gpu
