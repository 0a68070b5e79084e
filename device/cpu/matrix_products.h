#pragma once

namespace deepshard::device::cpu {

/// Routes LibTorch's fp32 `mm` and `addmm` to the thread's Tuning::matrix_library, once.
void install_matrix_products();

}  // namespace deepshard::device::cpu
