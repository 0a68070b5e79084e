#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <deepshard/common/fail.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>

namespace deepshard::kernels::cpu {
namespace {

/// MKL names the instruction set whose kernels it runs. On some processors it runs slower, generic
/// ones instead, whatever instructions they have.
bool has_tuned_blas() {
  constexpr int kAvx2Branch = 10;  // MKL_CBWR_AVX2
  // The second name is that of a static MKL, as in PyTorch's wheels.
  for (const char* name : {"MKL_CBWR_Get_Auto_Branch", "mkl_serv_cbwr_get_auto_branch"}) {
    if (const auto branch = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, name)))
      return branch() >= kAvx2Branch;
  }
  return false;
}

/// The input of this thread's SharedInputGuard. Each guard has a number of its own, from 1.
struct SharedInput {
  const void* data = nullptr;
  uint64_t guard = 0;
};
thread_local SharedInput shared_input;

/// `guard` is 0 unless the left operand is a shared input.
void multiply_on_this_thread(const Gemm& gemm, uint64_t guard) {
  thread_local const c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(kGemmScratch * sizeof(float));
  using Packed = std::tuple<uint64_t, const void*, int64_t, int64_t, int64_t, int64_t, bool>;
  thread_local Packed packed;
  const GemmKernels& kernels = gemm_kernels(gemm.a.is_bf16);
  const Packed left{guard,  gemm.a.data, gemm.a.row_stride, gemm.a.column_stride,
                    gemm.m, gemm.k,      gemm.a.is_bf16};
  const bool stays =
      kernels.multiply(gemm, static_cast<float*>(scratch.get()), guard != 0 && left == packed);
  packed = stays ? left : Packed{};
}

}  // namespace

bool is_available(MatrixLibrary library) {
  return library != MatrixLibrary::builtin || !supported_gemms().empty();
}

void require_available(MatrixLibrary library) {
  if (is_available(library)) return;
  fail(R"(deepshard.cpu.matrix_library: the builtin kernel needs AVX2 and FMA; use "auto")");
}

const MatmulAbilities& MatmulAbilities::here() {
  static const MatmulAbilities abilities{!supported_gemms().empty(), has_avx512(), has_amx(),
                                         has_tuned_blas()};
  return abilities;
}

MatrixLibrary choose_library(const MatmulShape& shape, const MatmulAbilities& abilities,
                             int threads) {
  using enum MatrixLibrary;
  const auto [m, n, k, bf16] = shape;
  if (!abilities.avx2) return libtorch;
  // Without AMX, LibTorch's bf16 is at best as fast as the builtin kernel, and on AVX2 far slower.
  if (bf16) return abilities.amx ? libtorch : builtin;
  if (m * n * k < int64_t{32} * 1024) return libtorch;
  if (!abilities.tuned_blas && !abilities.amx) return builtin;
  const bool streams_weights =
      m <= 256 && n * k >= int64_t{256} * 1024 && std::min({m, n, k}) >= 32;
  return streams_weights && abilities.avx512 && !abilities.amx && threads <= 2 ? builtin : libtorch;
}

bool uses_builtin(const MatmulShape& shape) {
  const MatrixLibrary wanted = torch_ext::current_cpu_options().matrix_library;
  return (wanted == MatrixLibrary::automatic
              ? choose_library(shape, MatmulAbilities::here(), at::get_num_threads())
              : wanted) == MatrixLibrary::builtin;
}

Matrix matrix_of(const at::Tensor& tensor, int64_t row) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(row), tensor.stride(row + 1),
          tensor.scalar_type() == at::kBFloat16};
}

void multiply_builtin(const Gemm& gemm) {
  constexpr int64_t kUnit = 48;                    // every tile's sides divide it
  constexpr int64_t kSmallest = int64_t{1} << 18;  // multiplications that are worth a thread
  const uint64_t guard = gemm.a.data == shared_input.data ? shared_input.guard : 0;
  const int64_t threads =
      at::in_parallel_region()
          ? 1
          : std::clamp<int64_t>(gemm.m * gemm.n * gemm.k / kSmallest, 1, at::get_num_threads());
  if (threads == 1) return multiply_on_this_thread(gemm, guard);

  // Each thread packs the rows and the columns of its own part, so the parts should be square.
  const auto part_of = [](int64_t side, int64_t parts) {
    return ((side - 1) / parts / kUnit + 1) * kUnit;
  };
  int64_t rows = gemm.m;
  int64_t columns = gemm.n;
  const auto cost = [&](int64_t m, int64_t n) {
    constexpr int64_t kPacking = 8;  // of one element, in multiplications
    return (std::min(m, gemm.m) + kPacking) * (std::min(n, gemm.n) + kPacking);
  };
  for (int64_t down = 1; down <= threads; ++down) {
    const int64_t m = part_of(gemm.m, down);
    const int64_t n = part_of(gemm.n, threads / down);
    if (cost(m, n) < cost(rows, columns)) std::tie(rows, columns) = std::pair(m, n);
  }
  const int64_t across = (gemm.n - 1) / columns + 1;
  // A part always goes to the same thread, whose cache and scratch memory may hold its input.
  at::parallel_for(0, across * ((gemm.m - 1) / rows + 1), 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = part / across * rows;
      const int64_t column = part % across * columns;
      multiply_on_this_thread(
          {std::min(rows, gemm.m - row), std::min(columns, gemm.n - column), gemm.k,
           gemm.a.from(row, 0), gemm.b.from(0, column), gemm.c.from(row, column),
           gemm.addend.data != nullptr ? gemm.addend.from(row, column) : Matrix{}},
          guard);
    }
  });
}

SharedInputGuard::SharedInputGuard(const at::Tensor& input) {
  static std::atomic<uint64_t> guards = 0;
  if (input.is_cpu() && torch_ext::has_plain_storage(input) && !torch_ext::is_sharded(input))
    shared_input = {input.const_data_ptr(), ++guards};
}

SharedInputGuard::~SharedInputGuard() { shared_input = {}; }

}  // namespace deepshard::kernels::cpu
