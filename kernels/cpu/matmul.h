#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace deepshard::kernels::cpu {

/// Offers LibTorch's fp32 and bf16 `mm`, `addmm` and `bmm` to CpuOptions::matrix_library from now
/// on.
void install_matmul();

/// One of the products of a group.
struct Product {
  at::Tensor out;
  at::Tensor a;
  at::Tensor b;
};

/// Computes all the products. With many of them, each thread takes whole ones, the largest first.
void matmul_group(std::span<const Product> products);

/// Writes a * b to the fp32 matrix `sum`, or adds it, without rounding it to the operands' type
/// first. Returns false, and does nothing, unless the builtin kernel takes the matmul.
bool matmul_into_fp32(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b, bool adds);

}  // namespace deepshard::kernels::cpu
