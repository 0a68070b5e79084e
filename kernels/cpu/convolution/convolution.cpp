#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <deepshard/kernels/cpu/convolution/algorithms.h>
#include <deepshard/kernels/cpu/convolution/convolution.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace convolutions {
namespace {

using at::Tensor;

std::optional<Convolution> as_convolution(const Tensor& input, const Tensor& weight,
                                          std::array<c10::SymIntArrayRef, 3> settings,
                                          bool transposed, const c10::SymInt& groups) {
  if (torch_ext::current_cpu_options().matrix_library == MatrixLibrary::libtorch || transposed ||
      groups != 1 || !is_packed(input) || !is_packed(weight) || input.dim() != 4 ||
      weight.dim() != 4 || input.dtype() != weight.dtype() || input.size(1) != weight.size(1) ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous ||
      weight.suggest_memory_format() != at::MemoryFormat::Contiguous)
    return std::nullopt;
  std::array<Pair, 3> pairs{};
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (settings[i].size() != 1 && settings[i].size() != 2) return std::nullopt;
    pairs[i] = {settings[i].front().expect_int(), settings[i].back().expect_int()};
  }
  Convolution call{input, weight, pairs[0], pairs[1], pairs[2]};
  double elements = static_cast<double>(input.size(0) * std::max(weight.size(0), weight.size(1)));
  for (const size_t axis : {0, 1}) {
    const int64_t side = input.size(2 + static_cast<int64_t>(axis)) + 2 * call.padding[axis];
    const int64_t reach = call.dilation[axis] * (call.window(axis) - 1) + 1;
    if (call.stride[axis] < 1 || call.padding[axis] < 0 || call.dilation[axis] < 1 || reach > side)
      return std::nullopt;
    call.grid[axis] = (side - reach) / call.stride[axis] + 1;
    elements *= static_cast<double>(side + 2 * reach);
  }
  constexpr int64_t kFewestChannels = 8;
  constexpr int64_t kFewestPixels = 48;  // below, converting the weight would dominate
  const MatmulShape shape{input.size(0) * call.grid[0] * call.grid[1], weight.size(0),
                          weight.numel() / weight.size(0), input.scalar_type() == at::kBFloat16};
  // Offsets have 32 bits. The kernel multiplies in fp32, which bf16 instructions would beat.
  if (elements > INT32_MAX || shape.n < kFewestChannels || shape.m < kFewestPixels ||
      !uses_builtin(shape) || gemm_kernels(shape.bf16).elements_per_lane > 1)
    return std::nullopt;
  return call;
}

std::optional<Tensor> forward(const Tensor& input, const Tensor& weight,
                              const std::optional<Tensor>& bias, c10::SymIntArrayRef stride,
                              c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                              bool transposed, c10::SymIntArrayRef /*output_padding*/,
                              c10::SymInt groups) {  // NOLINT(performance-unnecessary-value-param)
  const auto call = as_convolution(input, weight, {stride, padding, dilation}, transposed, groups);
  const bool has_bias = bias && bias->defined();
  if (!call || (has_bias && (!is_packed(*bias) || bias->dtype() != weight.dtype() ||
                             bias->sizes() != weight.sizes().slice(0, 1))))
    return std::nullopt;
  return (suits_winograd(*call) ? winograd_forward : direct_forward)(
      *call, has_bias ? bias->to(at::kFloat) : Tensor());
}

std::optional<std::tuple<Tensor, Tensor, Tensor>> backward(
    const Tensor& given, const Tensor& input, const Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef /*output_padding*/,
    c10::SymInt groups,  // NOLINT(performance-unnecessary-value-param)
    std::array<bool, 3> wanted) {
  const auto call = as_convolution(input, weight, {stride, padding, dilation}, transposed, groups);
  if (!call || !fits_row_kernels(given) || given.dtype() != input.dtype() ||
      given.sizes() != at::IntArrayRef{input.size(0), weight.size(0), call->grid[0], call->grid[1]})
    return std::nullopt;
  const Tensor gradient = given.contiguous();
  std::array<Tensor, 2> found;
  if (suits_winograd(*call)) {
    found = winograd_gradients(*call, gradient, {wanted[0], wanted[1]});
  } else {
    if (wanted[0]) found[0] = direct_input_gradient(*call, gradient);
    if (wanted[1]) found[1] = direct_weight_gradient(*call, gradient);
  }
  return std::tuple(found[0], found[1], wanted[2] ? gradient.sum({0, 2, 3}) : Tensor());
}

}  // namespace
}  // namespace convolutions

void install_convolution() {
  torch_ext::override_forward_on_cpu<at::_ops::convolution, convolutions::forward>();
  torch_ext::override_on_cpu<at::_ops::convolution_backward>(convolutions::backward);
}

}  // namespace deepshard::kernels::cpu
