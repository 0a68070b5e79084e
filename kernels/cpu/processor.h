#pragma once

#include <deepshard/kernels/cpu/gemm/gemm.h>
#include <deepshard/kernels/cpu/kernels.h>
#include <deepshard/kernels/cpu/rows/rows.h>

#include <bitset>
#include <span>
#include <vector>

namespace deepshard::kernels::cpu {

/// Returns the kernels that this processor can run, the fastest last.
const std::vector<const Kernels*>& supported_kernels();

inline const Kernels& kernels() { return *supported_kernels().back(); }

/// These return the matmul and row kernels that this processor can run, the fastest last. There may
/// be none.
const std::vector<const GemmKernels*>& supported_gemms();
const std::vector<const RowKernels*>& supported_row_kernels();

/// Returns the fastest matmul kernels for operands of this type. There must be some.
const GemmKernels& gemm_kernels(bool bf16);

inline const RowKernels& row_kernels() { return *supported_row_kernels().back(); }

bool has_avx512();
/// Whether the processor has tile instructions that multiply bf16.
bool has_amx();

/// A set of physical cores, each named by its first hardware thread.
using CoreSet = std::bitset<1024>;

CoreSet usable_cores();

/// Returns the processor time that the cgroup allows, in cores, or infinity if there is no limit.
double core_quota();

/// Returns the number of threads for a rank that may run on `mine`, beside the other ranks of its
/// host. `host` has the cores of every rank there, this one's included.
int thread_share(const CoreSet& mine, std::span<const CoreSet> host, double quota);

}  // namespace deepshard::kernels::cpu
