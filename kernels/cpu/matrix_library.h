#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/kernels/cpu/gemm.h>

namespace deepshard::kernels::cpu {

bool is_available(MatrixLibrary library);
/// Throws Error if this processor cannot run the library.
void require_available(MatrixLibrary library);

/// Resolves `automatic` from the processor, the shape and the thread count. Nothing is timed, so
/// that every run rounds alike.
MatrixLibrary choose_library(MatrixLibrary wanted, int64_t m, int64_t n, int64_t k,
                             bool bf16 = false);

/// Runs the builtin matmul kernel on all threads. Each takes a band of the result's longer side.
void multiply_builtin(const Gemm& gemm);
void multiply_builtin(const GemmOf<Bf16Bits>& gemm);
void multiply_on_this_thread(const Gemm& gemm);

}  // namespace deepshard::kernels::cpu
