#pragma once

namespace deepshard::kernels::cpu {

/// Computes the gates of `gru_cell` in one pass, on threads with CpuOptions::fused_kernels.
void install_gru_cell();

}  // namespace deepshard::kernels::cpu
