#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/kernels/cpu/gemm/gemm.h>

namespace deepshard::kernels::cpu {

bool is_available(MatrixLibrary library);
/// Throws Error if this processor cannot run the library.
void require_available(MatrixLibrary library);

/// What a processor, and LibTorch on it, can do.
struct MatmulAbilities {
  bool avx2;
  bool avx512;
  bool amx;
  bool tuned_blas;  ///< LibTorch's BLAS has kernels for this processor's vector instructions

  static const MatmulAbilities& here();
};

struct MatmulShape {
  int64_t m;
  int64_t n;
  int64_t k;
  bool bf16;
};

/// Resolves `automatic`. Nothing is timed, so that every run rounds alike.
MatrixLibrary choose_library(const MatmulShape& shape, const MatmulAbilities& abilities,
                             int threads);

/// Whether this thread's CPU options give such a matmul to the builtin kernel.
bool uses_builtin(const MatmulShape& shape);

/// Describes an fp32 or bf16 tensor's dimensions `row` and `row + 1`.
Matrix matrix_of(const at::Tensor& tensor, int64_t row = 0);

/// Runs the builtin matmul kernel on all threads. Each takes a band of the result.
void multiply_builtin(const Gemm& gemm);

/// While it lives, successive matmuls of this thread whose left operand is `input` pack it only
/// once. The input must not change meanwhile.
class SharedInputGuard {
 public:
  explicit SharedInputGuard(const at::Tensor& input);
  ~SharedInputGuard();
  SharedInputGuard(const SharedInputGuard&) = delete;
  SharedInputGuard& operator=(const SharedInputGuard&) = delete;
};

}  // namespace deepshard::kernels::cpu
