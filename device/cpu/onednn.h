#pragma once

#include <deepshard/device/cpu/gemm.h>

namespace deepshard::device::cpu {

bool has_onednn();

/// Uses LibTorch's intra-op threads. Does nothing in a build without oneDNN.
void onednn_gemm(const Gemm& gemm);

}  // namespace deepshard::device::cpu
