#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/norms.h>
#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/kernels/gpu/decoder_layers.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/torch_ext/custom_operator.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <torch/autograd.h>

namespace deepshard::kernels {
namespace {
namespace decoder {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch_ext::CustomOperator;

Normed plain_rms_norm(const Tensor& x, const Tensor& residual, const RmsNorm& norm) {
  const auto& [weight, epsilon, adds_one] = norm;
  const Tensor sum = residual.defined() ? residual + x : x;
  if (!adds_one) return {sum, at::rms_norm(sum, weight.sizes(), weight, epsilon)};
  // In 16 bits, adding 1 would round a small weight away.
  const at::ScalarType wide = c10::promoteTypes(sum.scalar_type(), at::kFloat);
  return {sum,
          at::rms_norm(sum.to(wide), weight.sizes(), weight.to(wide) + 1, epsilon).to(sum.dtype())};
}

std::tuple<Tensor, Tensor, Tensor> rms_norm_kernel(const Tensor& x,
                                                   const std::optional<Tensor>& residual,
                                                   const Tensor& weight, double epsilon,
                                                   bool adds_one) {
  return (x.is_cpu() ? cpu::rms_norm : gpu::rms_norm)(x, residual, weight, epsilon, adds_one);
}

std::tuple<Tensor, Tensor> rms_norm_backward_kernel(const Tensor& gradient,
                                                    const std::optional<Tensor>& addend,
                                                    const Tensor& x, const Tensor& weight,
                                                    const Tensor& inverses, bool adds_one) {
  return (x.is_cpu() ? cpu::rms_norm_backward : gpu::rms_norm_backward)(gradient, addend, x, weight,
                                                                        inverses, adds_one);
}

/// Returns the output, and then the sum if there is a residual.
struct FusedRmsNorm : torch::autograd::Function<FusedRmsNorm> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const std::optional<Tensor>& residual, double epsilon,
                               bool adds_one) {
    static const CustomOperator<rms_norm_kernel> op(
        "rms_norm(Tensor input, Tensor? residual, Tensor weight, float eps, bool adds_one) "
        "-> (Tensor, Tensor, Tensor)");
    const auto [output, sum, inverses] = op(x, residual, weight, epsilon, adds_one);
    context->save_for_backward({residual ? sum : x, weight, inverses});
    context->saved_data["epsilon"] = epsilon;
    context->saved_data["adds_one"] = adds_one;
    return residual ? variable_list{output, sum} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const CustomOperator<rms_norm_backward_kernel> op(
        "rms_norm_backward(Tensor gradient, Tensor? addend, Tensor input, Tensor weight, "
        "Tensor inverses, bool adds_one) -> (Tensor, Tensor)");
    const variable_list saved = context->get_saved_variables();
    const bool adds_one = context->saved_data["adds_one"].toBool();
    const bool has_residual = gradients.size() > 1;
    variable_list found(2);
    if (at::GradMode::is_enabled()) {
      found = torch_ext::differentiable_gradients(
          [&](const variable_list& in) {
            const Normed normed = plain_rms_norm(
                in[0], {}, {in[1], context->saved_data["epsilon"].toDouble(), adds_one});
            return variable_list{normed.output, normed.input};
          },
          {saved[0], saved[1]}, {gradients[0], has_residual ? gradients[1] : Tensor()});
    } else {
      std::tie(found[0], found[1]) =
          op(gradients[0], has_residual ? std::optional(gradients[1]) : std::nullopt, saved[0],
             saved[1], saved[2], adds_one);
    }
    return {found[0], found[1], has_residual ? found[0] : Tensor(), {}, {}};
  }
};

Tensor rotate_kernel(const Tensor& given, const Tensor& table, bool transposed) {
  const Tensor x = given.stride(3) == 1 ? given : given.contiguous();
  const int64_t heads = x.size(1);
  const int64_t length = x.size(2);
  const int64_t size = x.size(3);
  Tensor out =
      at::empty_strided(x.sizes(), {length * heads * size, size, heads * size, 1}, x.options());
  const Tensor angles = table.contiguous().expand({-1, x.size(0), -1, -1, -1});
  if (!x.is_cpu()) {
    gpu::rotate(x, angles, transposed, out);
    return out;
  }
  cpu::with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    const auto* from = static_cast<const Element*>(x.const_data_ptr());
    const auto* all_cosines = static_cast<const Element*>(angles.const_data_ptr());
    auto* to = static_cast<Element*>(out.mutable_data_ptr());
    cpu::for_each_row(x.size(0) * length, heads * size, [&](int64_t token) {
      const int64_t sample = token / length;
      const Element* cosines = all_cosines + sample * angles.stride(1) + token % length * size;
      const Element* first = from + sample * x.stride(0) + token % length * x.stride(2);
      for (int64_t head = 0; head < heads; ++head) {
        rows.rotate(first + head * x.stride(1), cosines, cosines + angles.stride(0), transposed,
                    to + (token * heads + head) * size, size);
      }
    });
  });
  return out;
}

struct FusedRotation : torch::autograd::Function<FusedRotation> {
  static Tensor forward(AutogradContext* context, const Tensor& heads, const Tensor& table,
                        bool transposed) {
    static const CustomOperator<rotate_kernel> op(
        "rotate(Tensor heads, Tensor table, bool transposed) -> Tensor");
    context->save_for_backward({table});
    context->saved_data["transposed"] = transposed;
    return op(heads, table, transposed);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {apply(gradients[0], context->get_saved_variables()[0],
                  !context->saved_data["transposed"].toBool()),
            {},
            {}};
  }
};

Tensor plain_gated(Gate gate, const Tensor& x, const Tensor& up) {
  return (gate == Gate::silu ? at::silu(x) : at::gelu(x, "tanh")) * up;
}

/// Calls work(kernels, rows) for each row of the matrices, with that row of each.
template <size_t Count, class Work>
void for_each_gated_row(int64_t gate, std::array<Tensor, Count> matrices, const Work& work) {
  for (Tensor& matrix : matrices) matrix = matrix.stride(1) == 1 ? matrix : matrix.contiguous();
  cpu::with_row_kernels(matrices[0], [&]<class Element>(const auto& rows, Element) {
    const auto& kernels = Gate{gate} == Gate::silu ? rows.silu : rows.gelu;
    cpu::for_each_row(matrices[0].size(0), matrices[0].size(1), [&](int64_t row) {
      std::array<Element*, Count> at{};
      for (size_t i = 0; i < Count; ++i)
        at[i] = cpu::elements_of<Element>(matrices[i]) + row * matrices[i].stride(0);
      work(kernels, at);
    });
  });
}

Tensor gated_kernel(const Tensor& x, const Tensor& up, int64_t gate) {
  if (!x.is_cpu()) return gpu::gated(Gate{gate} == Gate::silu, x, up);
  Tensor out = cpu::blank_like(x);
  for_each_gated_row(gate, std::array{x, up, out}, [&](const auto& kernels, const auto& at) {
    kernels.gate(at[0], at[1], at[2], x.size(1));
  });
  return out;
}

std::tuple<Tensor, Tensor> gated_backward_kernel(const Tensor& gradient, const Tensor& x,
                                                 const Tensor& up, int64_t gate) {
  if (!x.is_cpu()) return gpu::gated_backward(Gate{gate} == Gate::silu, gradient, x, up);
  const std::array all{gradient, x, up, cpu::blank_like(x), cpu::blank_like(x)};
  for_each_gated_row(gate, all, [&](const auto& kernels, const auto& at) {
    kernels.gate_gradient(at[0], at[1], at[2], at[3], at[4], x.size(1));
  });
  return {all[3], all[4]};
}

struct FusedGate : torch::autograd::Function<FusedGate> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& up, int64_t gate) {
    static const CustomOperator<gated_kernel> op(
        "gated(Tensor input, Tensor up, int gate) -> Tensor");
    context->save_for_backward({x, up});
    context->saved_data["gate"] = gate;
    return op(x, up, gate);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const CustomOperator<gated_backward_kernel> op(
        "gated_backward(Tensor gradient, Tensor input, Tensor up, int gate) -> (Tensor, Tensor)");
    const variable_list saved = context->get_saved_variables();
    const int64_t gate = context->saved_data["gate"].toInt();
    if (at::GradMode::is_enabled()) {
      const variable_list found = torch_ext::differentiable_gradients(
          [&](const auto& in) { return variable_list{plain_gated(Gate{gate}, in[0], in[1])}; },
          saved, gradients);
      return {found[0], found[1], {}};
    }
    const auto [of_x, of_up] = op(gradients[0], saved[0], saved[1], gate);
    return {of_x, of_up, {}};
  }
};

bool is_fusable(const Tensor& t) {
  return cpu::uses_fused_kernels() && (cpu::fits_row_kernels(t) || has_accelerator_type(t)) &&
         t.numel() > 0;
}

bool matches(const Tensor& t, const Tensor& model) {
  return t.device() == model.device() && t.dtype() == model.dtype() && t.sizes() == model.sizes();
}

Normed any_rms_norm(const Tensor& x, const Tensor& residual, const RmsNorm& norm) {
  if (residual.defined() && !matches(residual, x)) return any_rms_norm(residual + x, {}, norm);
  if (!is_fusable(x) || !is_fusable(norm.weight) || x.dim() == 0 ||
      norm.weight.device() != x.device() || norm.weight.dtype() != x.dtype() ||
      norm.weight.sizes() != x.sizes().slice(x.dim() - 1))
    return plain_rms_norm(x, residual, norm);
  const std::vector<Tensor> results = FusedRmsNorm::apply(
      x, norm.weight, residual.defined() ? std::optional(residual) : std::nullopt, norm.epsilon,
      norm.adds_one);
  return {residual.defined() ? results[1] : x, results[0]};
}

Tensor any_rotation(const Tensor& heads, const Tensor& table) {
  const Tensor angles = table.to(heads.dtype());
  if (is_fusable(heads) && table.device() == heads.device() && !table.requires_grad() &&
      heads.size(3) % 2 == 0)
    return FusedRotation::apply(heads, angles, false);
  const auto parts = angles.unbind();
  return heads * parts[0] + heads.roll(heads.size(3) / 2, -1) * parts[1];
}

Tensor any_gated(Gate gate, const Tensor& x, const Tensor& up) {
  if (!is_fusable(x) || x.dim() != 2 || !matches(up, x)) return plain_gated(gate, x, up);
  return FusedGate::apply(x, up, static_cast<int64_t>(gate));
}

}  // namespace decoder
}  // namespace

Normed rms_norm(const at::Tensor& x, const at::Tensor& residual, const RmsNorm& norm) {
  Normed normed;
  torch_ext::cross_checked(
      x, [&] { return (normed = decoder::any_rms_norm(x, residual, norm)).output; });
  return normed;
}

at::Tensor rotate(const at::Tensor& heads, const at::Tensor& table) {
  return torch_ext::cross_checked(heads, [&] { return decoder::any_rotation(heads, table); });
}

at::Tensor gated(Gate gate, const at::Tensor& x, const at::Tensor& up) {
  return torch_ext::cross_checked(x, [&] { return decoder::any_gated(gate, x, up); });
}

}  // namespace deepshard::kernels
