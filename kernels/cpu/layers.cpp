// Each kernel leaves to LibTorch the calls that it does not suit, and all that LibTorch would
// refuse.
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace {
namespace layers {

using at::Tensor;

std::optional<Tensor> activate(bool is_gelu, const Tensor& x) {
  if (!uses_fused_kernels() || !is_packed(x)) return std::nullopt;
  Tensor out = blank_like(x);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    parallel_parts(x.numel(), rows_per_task(1), [&](int64_t begin, int64_t end) {
      (is_gelu ? rows.gelu : rows.silu)
          .apply(elements_of<Element>(x) + begin, elements_of<Element>(out) + begin, end - begin);
    });
  });
  return out;
}

std::optional<Tensor> activate_backward(bool is_gelu, const Tensor& gradient, const Tensor& x) {
  if (!uses_fused_kernels() || !are_alike(gradient, x)) return std::nullopt;
  Tensor out = blank_like(x);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    parallel_parts(x.numel(), rows_per_task(1), [&](int64_t begin, int64_t end) {
      (is_gelu ? rows.gelu : rows.silu)
          .gradient(elements_of<Element>(gradient) + begin, elements_of<Element>(x) + begin,
                    elements_of<Element>(out) + begin, end - begin);
    });
  });
  return out;
}

std::optional<Tensor> gelu(const Tensor& x, std::string_view form) {
  return form == "tanh" ? activate(true, x) : std::nullopt;
}

std::optional<Tensor> gelu_backward(const Tensor& gradient, const Tensor& x,
                                    std::string_view form) {
  return form == "tanh" ? activate_backward(true, gradient, x) : std::nullopt;
}

std::optional<Tensor> silu(const Tensor& x) { return activate(false, x); }

std::optional<Tensor> silu_backward(const Tensor& gradient, const Tensor& x) {
  return activate_backward(false, gradient, x);
}

bool has_long_rows(const Tensor& t, int64_t dim) {
  return uses_fused_kernels() && is_packed(t) && t.dim() > 0 && (dim == -1 || dim == t.dim() - 1) &&
         t.size(-1) >= kShortestRow;
}

std::optional<Tensor> log_softmax(const Tensor& x, int64_t dim, bool widens) {
  if (widens || !has_long_rows(x, dim)) return std::nullopt;
  Tensor out = blank_like(x);
  const int64_t width = x.size(-1);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    for_each_row(x.numel() / width, width, [&](int64_t row) {
      rows.log_softmax(elements_of<Element>(x) + row * width,
                       elements_of<Element>(out) + row * width, width);
    });
  });
  return out;
}

std::optional<Tensor> log_softmax_backward(const Tensor& gradient, const Tensor& result,
                                           int64_t dim, at::ScalarType type) {
  if (type != result.scalar_type() || !has_long_rows(result, dim) || !are_alike(gradient, result))
    return std::nullopt;
  Tensor out = blank_like(result);
  const int64_t width = out.size(-1);
  with_row_kernels(out, [&]<class Element>(const auto& rows, Element) {
    for_each_row(out.numel() / width, width, [&](int64_t row) {
      rows.log_softmax_gradient(elements_of<Element>(gradient) + row * width,
                                elements_of<Element>(result) + row * width,
                                elements_of<Element>(out) + row * width, width);
    });
  });
  return out;
}

}  // namespace layers
}  // namespace

bool uses_fused_kernels() { return torch_ext::current_cpu_options().fused_kernels; }

bool fits_row_kernels(const at::Tensor& tensor) {
  return !supported_row_kernels().empty() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_neg() &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
}

bool is_packed(const at::Tensor& tensor) {
  return fits_row_kernels(tensor) && tensor.is_contiguous() && tensor.numel() > 0;
}

bool are_alike(const at::Tensor& a, const at::Tensor& b) {
  return is_packed(a) && is_packed(b) && a.sizes() == b.sizes() && a.dtype() == b.dtype();
}

at::Tensor blank_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

void install_layers() {
  torch_ext::override_forward_on_cpu<at::_ops::gelu, layers::gelu>();
  torch_ext::override_on_cpu<at::_ops::gelu_backward>(layers::gelu_backward);
  torch_ext::override_forward_on_cpu<at::_ops::silu, layers::silu>();
  torch_ext::override_on_cpu<at::_ops::silu_backward>(layers::silu_backward);
  // It is not cross-checked, because masked logits would dominate the norm.
  torch_ext::override_on_cpu<at::_ops::_log_softmax>(layers::log_softmax);
  torch_ext::override_on_cpu<at::_ops::_log_softmax_backward_data>(layers::log_softmax_backward);
}

}  // namespace deepshard::kernels::cpu
