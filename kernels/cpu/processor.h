#pragma once

#include <deepshard/kernels/cpu/gemm.h>
#include <deepshard/kernels/cpu/kernels.h>
#include <deepshard/kernels/cpu/rows.h>

#include <bitset>
#include <span>
#include <vector>

namespace deepshard::kernels::cpu {

/// The kernels that this processor can run, the fastest last.
const std::vector<const Kernels*>& supported_kernels();

inline const Kernels& kernels() { return *supported_kernels().back(); }

/// Likewise; there may be none.
const std::vector<GemmKernel>& supported_gemms();
const std::vector<const RowKernels*>& supported_row_kernels();

/// Null if the processor cannot multiply bf16.
Bf16GemmKernel bf16_gemm();

inline const RowKernels& row_kernels() { return *supported_row_kernels().back(); }

bool has_avx512();
bool is_intel();

/// Physical cores, each named by its first hardware thread.
using CoreSet = std::bitset<1024>;

CoreSet usable_cores();

/// The processor time that the control group allows, in cores; infinite if there is no limit.
double core_quota();

/// Threads for a rank that may run on `mine`, beside the other ranks of its host. `host` has every
/// such rank's cores, this one's included.
int thread_share(const CoreSet& mine, std::span<const CoreSet> host, double quota);

}  // namespace deepshard::kernels::cpu
