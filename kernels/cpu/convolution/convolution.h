#pragma once

namespace deepshard::kernels::cpu {

/// Offers LibTorch's `convolution` and its backward to CpuOptions::matrix_library from now on.
void install_convolution();

}  // namespace deepshard::kernels::cpu
