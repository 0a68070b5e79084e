#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <deepshard/common/fail.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/kernels/cpu/processor.h>

#include <algorithm>

namespace deepshard::kernels::cpu {

bool is_available(MatrixLibrary library) {
  return library != MatrixLibrary::builtin || !supported_gemms().empty();
}

void require_available(MatrixLibrary library) {
  if (is_available(library)) return;
  fail(R"(deepshard.cpu.matrix_library: the builtin kernel needs AVX2 and FMA; use "auto")");
}

MatrixLibrary choose_library(MatrixLibrary wanted, int64_t m, int64_t n, int64_t k, bool bf16) {
  using enum MatrixLibrary;
  if (bf16 && bf16_gemm() == nullptr) return libtorch;
  if (wanted != automatic) return wanted;
  if (!is_available(builtin) || std::min({m, n, k}) < 32) return libtorch;
  // LibTorch's x86 builds use MKL, which runs at half speed on other makers' processors.
  if (!is_intel()) return builtin;
  if (bf16) return libtorch;  // which may use AMX
  const bool streams_weights = m <= 256 && n * k >= int64_t{256} * 1024;
  return streams_weights && has_avx512() && at::get_num_threads() <= 2 ? builtin : libtorch;
}

void multiply_on_this_thread(const Gemm& gemm) {
  thread_local const c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(kGemmScratch * sizeof(float));
  supported_gemms().back()(gemm, static_cast<float*>(scratch.get()));
}

namespace {

void multiply_band(const Gemm& gemm) { multiply_on_this_thread(gemm); }

void multiply_band(const GemmOf<Bf16Bits>& gemm) {
  thread_local const c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(kBf16GemmScratch * sizeof(float));
  bf16_gemm()(gemm, static_cast<float*>(scratch.get()));
}

template <class Element>
void multiply_in_bands(const GemmOf<Element>& gemm) {
  constexpr int64_t kUnit = 48;
  const bool by_rows = gemm.m > gemm.n;
  const int64_t side = by_rows ? gemm.m : gemm.n;
  const int64_t band = ((side - 1) / at::get_num_threads() / kUnit + 1) * kUnit;
  parallel_for((side + band - 1) / band, [&](int64_t index) {
    const int64_t first = index * band;
    GemmOf<Element> part = gemm;
    (by_rows ? part.m : part.n) = std::min(band, side - first);
    if (by_rows) {
      part.a.data += first * part.a.row_stride;
      part.c += first * part.c_stride;
    } else {
      part.b.data += first * part.b.column_stride;
      part.c += first;
      if (part.bias != nullptr) part.bias += first;
    }
    multiply_band(part);
  });
}

}  // namespace

void multiply_builtin(const Gemm& gemm) { multiply_in_bands(gemm); }

void multiply_builtin(const GemmOf<Bf16Bits>& gemm) { multiply_in_bands(gemm); }

}  // namespace deepshard::kernels::cpu
