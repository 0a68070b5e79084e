#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/constant_pad_nd.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/kernels/gpu/fp8_cast.h>
#include <deepshard/precision/fp8/arithmetic.h>

#include <cfloat>

namespace deepshard::fp8 {
namespace {

/// A GPU's FP8 matmul needs contiguous rows, and sizes that are multiples of 16.
at::Tensor aligned_rows(const at::Tensor& matrix) {
  const auto gap = [&](int64_t dim) { return -matrix.size(dim) & 15; };
  at::Tensor bytes = matrix.view(at::kByte);
  if (gap(0) + gap(1) > 0) bytes = at::constant_pad_nd(bytes, {0, gap(1), 0, gap(0)});
  return bytes.contiguous().view(matrix.scalar_type());
}

at::Tensor native_scaled_matmul(const Quantised& left, const Quantised& right,
                                at::ScalarType type) {
  at::Tensor padded = at::_scaled_mm(aligned_rows(left.values), aligned_rows(right.values.t()).t(),
                                     left.factor, right.factor, {}, {}, type);
  const at::Tensor result =
      padded.narrow(0, 0, left.values.size(0)).narrow(1, 0, right.values.size(1));
  return result.numel() == padded.numel() ? padded : result.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

double largest(at::ScalarType type) { return type == at::kFloat8_e4m3fn ? 448 : 57'344; }

at::Tensor amax_of(const at::Tensor& values) {
  // A transposed matrix would be copied first.
  const auto [lowest, highest] =
      at::aminmax(values.dim() == 2 && values.stride(0) == 1 ? values.t() : values);
  return highest.maximum(lowest.neg()).to(at::kFloat);
}

at::Tensor scale_for(const at::Tensor& amax, const at::Tensor& limit) {
  return limit.div(amax.abs()).clamp_max_(FLT_MAX);  // an amax may be -0
}

at::Tensor quantise(const at::Tensor& values, const at::Tensor& scale, at::ScalarType type) {
  if (kernels::gpu::fits_fp8_kernels(values)) return kernels::gpu::fp8_cast(values, scale, type);
  // With a dimension, the scale makes the result fp32. LibTorch's casts differ beyond the range.
  return values.mul(scale.view({1})).clamp_(-largest(type), largest(type)).to(type);
}

bool multiplies_natively(at::Device where, at::ScalarType left, at::ScalarType right) {
  const device::Accelerator* gpu = device::accelerator_of(where);
  return gpu != nullptr && gpu->compute_capability(where.index()) >= 89 &&
         (left == at::kFloat8_e4m3fn || right == at::kFloat8_e4m3fn);
}

at::Tensor scaled_matmul(const Quantised& left, const Quantised& right, at::ScalarType type) {
  if (multiplies_natively(left.values.device(), left.values.scalar_type(),
                          right.values.scalar_type()))
    return native_scaled_matmul(left, right, type);
  return left.values.to(at::kFloat)
      .mm(right.values.to(at::kFloat))
      .mul_(left.factor)
      .mul_(right.factor)
      .to(type);
}

}  // namespace deepshard::fp8
