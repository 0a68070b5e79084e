#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::kernels {

/// Applies one linear layer to each group of rows, as a single operator. `input` is [rows, inputs],
/// `weights` is [groups, outputs, inputs], and group g consists of the next `sizes[g]` rows. An
/// empty group's weight gets a gradient of zeros.
at::Tensor grouped_linear(const at::Tensor& input, const at::Tensor& weights,
                          const std::vector<int64_t>& sizes);

}  // namespace deepshard::kernels
