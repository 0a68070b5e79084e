#pragma once

namespace deepshard::kernels::cpu {

/// Offers LibTorch's fp32 and bf16 `mm` and `addmm` to CpuOptions::matrix_library from now on.
void install_matmul();

}  // namespace deepshard::kernels::cpu
