#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/cpu/matrix_library.h>
#include <deepshard/device/cpu/onednn.h>
#include <deepshard/device/cpu/parallel.h>
#include <deepshard/device/cpu/processor.h>

#include <algorithm>

namespace deepshard::device::cpu {
namespace {

#ifdef __x86_64__
constexpr bool kX86 = true;

/// Each thread takes a band of the result's longer side.
void multiply_builtin(const Gemm& gemm) {
  constexpr int64_t kUnit = 48;
  const bool by_rows = gemm.m > gemm.n;
  const int64_t side = by_rows ? gemm.m : gemm.n;
  const int64_t band = ((side - 1) / at::get_num_threads() / kUnit + 1) * kUnit;
  parallel_for((side + band - 1) / band, [&](int64_t index) {
    thread_local const c10::DataPtr scratch =
        c10::GetCPUAllocator()->allocate(kGemmScratch * sizeof(float));
    const int64_t first = index * band;
    Gemm part = gemm;
    (by_rows ? part.m : part.n) = std::min(band, side - first);
    if (by_rows) {
      part.a.data += first * part.a.row_stride;
      part.c += first * part.c_stride;
    } else {
      part.b.data += first * part.b.column_stride;
      part.c += first;
      if (part.bias != nullptr) part.bias += first;
    }
    streaming_gemm(part, static_cast<float*>(scratch.get()));
  });
}
#else
constexpr bool kX86 = false;
void multiply_builtin(const Gemm&) {}
#endif

}  // namespace

bool is_available(MatrixLibrary library) {
  if (library == MatrixLibrary::onednn) return has_onednn();
  return library != MatrixLibrary::builtin || has_avx512();
}

void require_available(MatrixLibrary library) {
  if (is_available(library)) return;
  fail(R"(deepshard.cpu.matrix_library: {}; use "auto")", library == MatrixLibrary::onednn
                                                              ? "this build has no oneDNN"
                                                              : "the builtin kernel needs AVX-512");
}

MatrixLibrary choose_library(MatrixLibrary wanted, int64_t m, int64_t n, int64_t k) {
  using enum MatrixLibrary;
  if (wanted != automatic) return wanted;
  if (!kX86 || std::min({m, n, k}) < 32) return libtorch;
  // LibTorch's x86 builds use MKL, which runs at half speed on other makers' processors.
  if (!is_intel()) return has_avx512() ? builtin : has_onednn() ? onednn : libtorch;
  const bool streams_weights = m <= 256 && n * k >= int64_t{256} * 1024;
  return streams_weights && has_avx512() && at::get_num_threads() <= 2 ? builtin : libtorch;
}

void multiply(MatrixLibrary library, const Gemm& gemm) {
  if (library == MatrixLibrary::onednn) {
    onednn_gemm(gemm);
  } else {
    multiply_builtin(gemm);
  }
}

}  // namespace deepshard::device::cpu
