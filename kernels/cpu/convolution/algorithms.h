#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/range.h>
#include <deepshard/kernels/cpu/gemm/gemm.h>

#include <array>

// Both algorithms multiply in fp32, and give the same bits on any number of threads.
namespace deepshard::kernels::cpu::convolutions {

using Pair = std::array<int64_t, 2>;  // vertical, then horizontal

/// A two-dimensional convolution of contiguous fp32 or bf16 tensors, in one group.
struct Convolution {
  at::Tensor input;
  at::Tensor weight;
  Pair stride;
  Pair padding;
  Pair dilation;
  Pair grid{};  ///< of the output

  int64_t window(size_t axis) const { return weight.size(2 + static_cast<int64_t>(axis)); }
};

/// `bias` is undefined, or in fp32.
at::Tensor direct_forward(const Convolution& call, const at::Tensor& bias);
at::Tensor direct_input_gradient(const Convolution& call, const at::Tensor& gradient);
at::Tensor direct_weight_gradient(const Convolution& call, const at::Tensor& gradient);

bool suits_winograd(const Convolution& call);
at::Tensor winograd_forward(const Convolution& call, const at::Tensor& bias);
/// Returns those of the input's and the weight's gradients that are wanted.
std::array<at::Tensor, 2> winograd_gradients(const Convolution& call, const at::Tensor& gradient,
                                             std::array<bool, 2> wanted);

inline int64_t parts_of(int64_t total, int64_t length) { return (total + length - 1) / length; }
inline Range part_of(int64_t total, int64_t length, int64_t index) {
  return {index * length, std::min(total, (index + 1) * length)};
}

/// Describes a contiguous tensor as rows of this length.
inline Matrix rows_of(const at::Tensor& tensor, int64_t length) {
  return {const_cast<void*>(tensor.const_data_ptr()), length, 1,
          tensor.scalar_type() == at::kBFloat16};
}

/// A small weight's gradient has too few `tiles` for the threads, so its pixels are divided too.
/// Returns the blocks of them in one part. It is fixed, so that no sum depends on the threads.
inline int64_t blocks_per_part(int64_t blocks, int64_t tiles) {
  constexpr int64_t kTasks = 16;
  return std::max<int64_t>(8, parts_of(blocks, parts_of(kTasks, tiles)));
}

/// Adds the parts of a weight's gradient, which are [parts, filters, taps] in fp32.
inline at::Tensor sum_of_parts(const at::Tensor& parts, const at::Tensor& weight) {
  const at::Tensor total = parts[0];
  for (int64_t part = 1; part < parts.size(0); ++part) total.add_(parts[part]);
  return total.view(weight.sizes()).to(weight.dtype(), false, parts.size(0) > 1);
}

}  // namespace deepshard::kernels::cpu::convolutions
