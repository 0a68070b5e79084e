// Each kernel leaves to LibTorch the calls that it does not suit, and all that LibTorch would
// refuse.
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/zeros.h>
#include <deepshard/kernels/cpu/attention.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/torch_ext/backend_kernels.h>

namespace deepshard::kernels::cpu {
namespace {
namespace layers {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

// In shorter rows, most of a vector would be unused.
constexpr int64_t kShortestRow = 32;

bool is_enabled() { return torch_ext::current_cpu_options().fused_kernels; }

bool is_packed(const Tensor& t) {
  return fits_row_kernels(t) && t.is_contiguous() && t.numel() > 0;
}

bool are_alike(const Tensor& a, const Tensor& b) {
  return is_packed(a) && is_packed(b) && a.sizes() == b.sizes() && a.dtype() == b.dtype();
}

bool has_long_rows(const Tensor& t) {
  return is_packed(t) && t.scalar_type() == at::kFloat && t.dim() > 0 && t.size(-1) >= kShortestRow;
}

bool is_last(int64_t dim, const Tensor& t) { return dim == -1 || dim == t.dim() - 1; }

Tensor blank_like(const Tensor& t) { return at::empty(t.sizes(), t.options()); }

/// Calls work(row, offset) for each row of `t`.
template <class Work>
void for_each_row(const Tensor& t, const Work& work) {
  const int64_t width = t.size(-1);
  parallel_parts(t.numel() / width, rows_per_task(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) work(row, row * width);
  });
}

std::optional<Tensor> gelu(const Tensor& x, std::string_view form) {
  if (!is_enabled() || form != "tanh" || !is_packed(x)) return std::nullopt;
  Tensor out = blank_like(x);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    parallel_parts(x.numel(), rows_per_task(1), [&](int64_t begin, int64_t end) {
      rows.gelu(static_cast<const Element*>(x.const_data_ptr()) + begin,
                static_cast<Element*>(out.mutable_data_ptr()) + begin, end - begin);
    });
  });
  return out;
}

std::optional<Tensor> gelu_backward(const Tensor& gradient, const Tensor& x,
                                    std::string_view form) {
  if (!is_enabled() || form != "tanh" || !are_alike(gradient, x)) return std::nullopt;
  Tensor out = blank_like(x);
  with_row_kernels(x, [&]<class Element>(const auto& rows, Element) {
    parallel_parts(x.numel(), rows_per_task(1), [&](int64_t begin, int64_t end) {
      rows.gelu_gradient(static_cast<const Element*>(gradient.const_data_ptr()) + begin,
                         static_cast<const Element*>(x.const_data_ptr()) + begin,
                         static_cast<Element*>(out.mutable_data_ptr()) + begin, end - begin);
    });
  });
  return out;
}

std::optional<Tensor> log_softmax(const Tensor& x, int64_t dim, bool widens) {
  if (!is_enabled() || widens || !has_long_rows(x) || !is_last(dim, x)) return std::nullopt;
  Tensor out = blank_like(x);
  const auto* from = x.const_data_ptr<float>();
  auto* to = out.mutable_data_ptr<float>();
  for_each_row(
      x, [&](int64_t, int64_t at) { row_kernels().log_softmax(from + at, to + at, x.size(-1)); });
  return out;
}

std::optional<Tensor> log_softmax_backward(const Tensor& gradient, const Tensor& result,
                                           int64_t dim, at::ScalarType type) {
  if (!is_enabled() || type != at::kFloat || !has_long_rows(result) || !is_last(dim, result) ||
      !are_alike(gradient, result)) {
    return std::nullopt;
  }
  Tensor out = blank_like(result);
  const auto* given = gradient.const_data_ptr<float>();
  const auto* from = result.const_data_ptr<float>();
  auto* to = out.mutable_data_ptr<float>();
  for_each_row(out, [&](int64_t, int64_t at) {
    row_kernels().log_softmax_gradient(given + at, from + at, to + at, out.size(-1));
  });
  return out;
}

/// Returns the elements of a norm's weight or bias, or null if they do not suit.
const float* factors_for(const Tensor& x, c10::SymIntArrayRef shape, const Optional& factors) {
  const bool suits = has_long_rows(x) && shape.size() == 1 && shape[0] == x.size(-1) && factors &&
                     factors->defined() && has_long_rows(*factors) && factors->dim() == 1 &&
                     factors->size(0) == x.size(-1);
  return suits ? factors->const_data_ptr<float>() : nullptr;
}

std::optional<Three> layer_norm(const Tensor& x, c10::SymIntArrayRef shape, const Optional& weight,
                                const Optional& bias, double epsilon) {
  const float* scales = is_enabled() ? factors_for(x, shape, weight) : nullptr;
  const float* shifts = scales != nullptr ? factors_for(x, shape, bias) : nullptr;
  if (shifts == nullptr) return std::nullopt;
  at::DimVector by_row(x.sizes());
  by_row.back() = 1;
  Three results{blank_like(x), at::empty(by_row, x.options()), at::empty(by_row, x.options())};
  const auto* from = x.const_data_ptr<float>();
  auto* to = std::get<0>(results).mutable_data_ptr<float>();
  auto* means = std::get<1>(results).mutable_data_ptr<float>();
  auto* inverses = std::get<2>(results).mutable_data_ptr<float>();
  for_each_row(x, [&](int64_t row, int64_t at) {
    const Moments found = row_kernels().norm(from + at, scales, shifts, static_cast<float>(epsilon),
                                             to + at, x.size(-1));
    means[row] = found.mean;
    inverses[row] = found.inverse_deviation;
  });
  return results;
}

std::optional<Three> layer_norm_backward(const Tensor& gradient, const Tensor& x,
                                         c10::SymIntArrayRef shape, const Tensor& mean,
                                         const Tensor& inverse, const Optional& weight,
                                         const Optional& bias, std::array<bool, 3> wanted) {
  const float* scales = is_enabled() ? factors_for(x, shape, weight) : nullptr;
  if (scales == nullptr || factors_for(x, shape, bias) == nullptr || !are_alike(gradient, x) ||
      !are_alike(mean, inverse) || mean.dtype() != x.dtype() ||
      mean.numel() * x.size(-1) != x.numel()) {
    return std::nullopt;
  }
  constexpr int64_t kRowsPerSum = 64;  // fixed, so that no sum depends on the threads
  const int64_t width = x.size(-1);
  const Tensor of_x = blank_like(x);
  const int64_t parts = (mean.numel() + kRowsPerSum - 1) / kRowsPerSum;
  const Tensor sums = at::zeros({2, parts, width}, x.options());
  parallel_parts(mean.numel(), kRowsPerSum, [&](int64_t begin, int64_t end) {
    float* partial_sums = sums.mutable_data_ptr<float>() + begin / kRowsPerSum * width;
    const auto* given = gradient.const_data_ptr<float>();
    const auto* from = x.const_data_ptr<float>();
    const auto* means = mean.const_data_ptr<float>();
    const auto* inverses = inverse.const_data_ptr<float>();
    auto* to = of_x.mutable_data_ptr<float>();
    for (int64_t row = begin, at = begin * width; row < end; ++row, at += width) {
      row_kernels().norm_gradient({given + at,
                                   from + at,
                                   scales,
                                   {means[row], inverses[row]},
                                   to + at,
                                   partial_sums,
                                   partial_sums + parts * width},
                                  width);
    }
  });
  return Three{wanted[0] ? of_x : Tensor(), wanted[1] ? sums[0].sum(0) : Tensor(),
               wanted[2] ? sums[1].sum(0) : Tensor()};
}

bool is_heads(const Tensor& t) {
  return fits_row_kernels(t) && t.dim() == 4 && t.numel() > 0 && t.stride(3) == 1 &&
         t.stride(2) >= t.size(3);
}

std::optional<Attention> as_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                      double dropout, bool causal, const Optional& mask,
                                      std::optional<double> scale) {
  constexpr int64_t kFewest = 16;  // queries, and elements in one: below, packing would dominate
  if (!is_enabled() || torch_ext::current_cpu_options().matrix_library == MatrixLibrary::libtorch ||
      dropout != 0 || (mask && mask->defined()) || !is_heads(q) || !is_heads(k) || !is_heads(v) ||
      k.dtype() != q.dtype() || v.dtype() != q.dtype() || k.sizes() != v.sizes() ||
      q.size(0) != k.size(0) || q.size(1) % k.size(1) != 0 || q.size(3) != k.size(3) ||
      std::min(q.size(2), q.size(3)) < kFewest)
    return std::nullopt;
  const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(q.size(3))));
  // On Intel processors, LibTorch's bf16 matmuls are faster than any in fp32.
  if (!(factor > 0) || (q.scalar_type() != at::kFloat && is_intel())) return std::nullopt;
  return Attention{q.to(at::kFloat), k.to(at::kFloat), v.to(at::kFloat), causal, factor};
}

std::optional<std::tuple<Tensor, Tensor>> attention(const Tensor& q, const Tensor& k,
                                                    const Tensor& v, double dropout, bool causal,
                                                    const Optional& mask,
                                                    std::optional<double> scale) {
  if (const auto call = as_attention(q, k, v, dropout, causal, mask, scale)) {
    const auto [result, log_sums] = attend(*call);
    return std::tuple(result.to(q.scalar_type()), log_sums);
  }
  return std::nullopt;
}

std::optional<Three> attention_backward(const Tensor& gradient, const Tensor& q, const Tensor& k,
                                        const Tensor& v, const Tensor& result,
                                        const Tensor& log_sums, double dropout, bool causal,
                                        const Optional& mask, std::optional<double> scale) {
  const auto call = as_attention(q, k, v, dropout, causal, mask, scale);
  if (call && is_heads(result) && result.sizes() == q.sizes() && gradient.sizes() == q.sizes() &&
      gradient.dtype() == q.dtype() && log_sums.scalar_type() == at::kFloat &&
      log_sums.sizes() == q.sizes().slice(0, 3)) {
    const auto [of_q, of_k, of_v] =
        attention_gradients(*call, result.to(at::kFloat), log_sums,
                            (is_heads(gradient) ? gradient : gradient.contiguous()).to(at::kFloat));
    return Three{of_q.to(q.scalar_type()), of_k.to(q.scalar_type()), of_v.to(q.scalar_type())};
  }
  return std::nullopt;
}

}  // namespace layers
}  // namespace

bool fits_row_kernels(const at::Tensor& tensor) {
  return !supported_row_kernels().empty() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_neg() &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
}

void install_layers() {
  torch_ext::override_on_cpu<at::_ops::gelu>(layers::gelu);
  torch_ext::override_on_cpu<at::_ops::gelu_backward>(layers::gelu_backward);
  torch_ext::override_on_cpu<at::_ops::_log_softmax>(layers::log_softmax);
  torch_ext::override_on_cpu<at::_ops::_log_softmax_backward_data>(layers::log_softmax_backward);
  torch_ext::override_on_cpu<at::_ops::native_layer_norm>(layers::layer_norm);
  torch_ext::override_on_cpu<at::_ops::native_layer_norm_backward>(layers::layer_norm_backward);
  torch_ext::override_on_cpu<at::_ops::_scaled_dot_product_flash_attention_for_cpu>(
      layers::attention);
  torch_ext::override_on_cpu<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward>(
      layers::attention_backward);
}

}  // namespace deepshard::kernels::cpu
