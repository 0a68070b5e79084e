// LibTorch has a fused operator for the gates, with its derivatives, but kernels only for GPUs.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_gru_cell_backward_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gru_cell_native.h>
#include <ATen/ops/mm.h>
#include <deepshard/kernels/cpu/gru_cell.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/torch_ext/backend_kernels.h>

namespace deepshard::kernels::cpu {
namespace {
namespace gru {

using at::Tensor;
using Optional = std::optional<Tensor>;

constexpr int64_t kSavedParts = 5;

bool is_fp32(const Tensor& t, at::IntArrayRef sizes) {
  return is_packed(t) && t.scalar_type() == at::kFloat && t.sizes() == sizes;
}

bool is_bias(const Optional& bias, int64_t width) {
  return bias && bias->defined() && is_fp32(*bias, {3 * width});
}

Tensor cell(const Tensor& x, const Tensor& state, const Tensor& input_weight,
            const Tensor& state_weight, const Optional& input_bias, const Optional& state_bias) {
  if (uses_fused_kernels() && !at::autocast::is_autocast_enabled(at::kCPU) && input_bias &&
      input_bias->defined() && state_bias && state_bias->defined() &&
      torch_ext::are_ordinary({x, state, input_weight, state_weight, *input_bias, *state_bias}) &&
      x.dim() == 2 && state.dim() == 2 && is_bias(input_bias, state.size(1)) &&
      is_bias(state_bias, state.size(1)) && is_fp32(state, {x.size(0), state.size(1)}) &&
      is_fp32(input_weight, {3 * state.size(1), x.size(1)}) &&
      is_fp32(state_weight, {3 * state.size(1), state.size(1)})) {
    const Tensor from_input = at::mm(x, input_weight.t());
    return std::get<0>(at::_thnn_fused_gru_cell(from_input, at::mm(state, state_weight.t()), state,
                                                input_bias, state_bias));
  }
  return at::native::gru_cell(x, state, input_weight, state_weight, input_bias, state_bias);
}

float* row_of(const Tensor& matrix, int64_t row) {
  return elements_of<float>(matrix) + row * matrix.size(1);
}

std::optional<std::tuple<Tensor, Tensor>> gates(const Tensor& from_input, const Tensor& from_state,
                                                const Tensor& state, const Optional& input_bias,
                                                const Optional& state_bias) {
  if (state.dim() != 2 || !input_bias || !state_bias) return std::nullopt;
  const int64_t rows = state.size(0);
  const int64_t width = state.size(1);
  if (!is_fp32(state, {rows, width}) || !is_fp32(from_input, {rows, 3 * width}) ||
      !are_alike(from_state, from_input) || !is_bias(input_bias, width) ||
      !is_bias(state_bias, width))
    return std::nullopt;
  const Tensor next = blank_like(state);
  const Tensor saved = at::empty({rows, kSavedParts * width}, at::kFloat);
  for_each_row(rows, kSavedParts * width, [&](int64_t row) {
    row_kernels().gru(
        {row_of(from_input, row), elements_of<float>(*input_bias), row_of(from_state, row),
         elements_of<float>(*state_bias), row_of(state, row)},
        row_of(next, row), row_of(saved, row), width);
  });
  return std::tuple(next, saved);
}

std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>> gates_backward(
    const Tensor& given, const Tensor& given_saved, bool /*has_bias*/) {
  const Tensor gradient = given.contiguous();
  const Tensor saved = given_saved.contiguous();
  if (gradient.dim() != 2 || !is_fp32(gradient, gradient.sizes()) ||
      !is_fp32(saved, {gradient.size(0), kSavedParts * gradient.size(1)}))
    return std::nullopt;
  const int64_t rows = gradient.size(0);
  const int64_t width = gradient.size(1);
  const std::array of_gates{at::empty({rows, 3 * width}, at::kFloat),
                            at::empty({rows, 3 * width}, at::kFloat)};
  const Tensor of_state = blank_like(gradient);
  for_each_row(rows, kSavedParts * width, [&](int64_t row) {
    row_kernels().gru_gradient(row_of(gradient, row), row_of(saved, row), row_of(of_gates[0], row),
                               row_of(of_gates[1], row), row_of(of_state, row), width);
  });
  return std::tuple(of_gates[0], of_gates[1], of_state, of_gates[0].sum(0), of_gates[1].sum(0));
}

}  // namespace gru
}  // namespace

void install_gru_cell() {
  torch_ext::override_on_cpu<at::_ops::_thnn_fused_gru_cell>(gru::gates);
  torch_ext::override_on_cpu<at::_ops::_thnn_fused_gru_cell_backward>(gru::gates_backward);
  torch_ext::override_composite_on_cpu<gru::cell>("gru_cell");
}

}  // namespace deepshard::kernels::cpu
