#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/config_schemas/config.h>

namespace deepshard::kernels {

/// Returns Muon's update for a matrix: five steps of the quintic Newton-Schulz iteration, which
/// bring its singular values near 1, times the root of rows / columns if that is above 1. The
/// products are computed in `type`.
at::Tensor orthogonalize(const at::Tensor& matrix, NewtonSchulz method, at::ScalarType type);

/// Returns a number that is proportional to the time of `orthogonalize`.
double orthogonalization_cost(int64_t rows, int64_t columns);

}  // namespace deepshard::kernels
