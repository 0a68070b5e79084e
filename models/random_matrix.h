#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::models {

/// Returns an fp32 matrix of normally distributed values, from the default generator. `zero_row` is
/// all zeros, unless it is negative. In a factory at ZeRO stage 3, each rank draws only its shard
/// of a large matrix.
at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation, int64_t zero_row = -1);

}  // namespace deepshard::models
