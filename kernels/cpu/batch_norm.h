#pragma once

namespace deepshard::kernels::cpu {

/// Overrides LibTorch's batch norm in training mode with the row kernels, on threads with
/// CpuOptions::fused_kernels.
void install_batch_norm();

}  // namespace deepshard::kernels::cpu
