#include <ATen/Parallel.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/device/cpu/layers.h>
#include <deepshard/device/cpu/matrix_library.h>
#include <deepshard/device/cpu/matrix_products.h>
#include <deepshard/device/cpu_options.h>
#include <dlfcn.h>
#include <omp.h>

namespace deepshard::device {
namespace {

thread_local CpuOptions active_tuning;

/// MKL, if LibTorch has it, keeps a count of its own. Returns the one before.
int set_mkl_threads(int threads) {
  static const auto set =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  return set != nullptr ? set(threads) : 0;
}

}  // namespace

const CpuOptions& current_cpu_options() { return active_tuning; }

CpuOptionsGuard::CpuOptionsGuard(const CpuOptions& cpu_options) : outer_(active_tuning) {
  if (cpu_options.caching_allocator) cpu::install_allocator();
  if (cpu_options.fused_kernels) cpu::install_layers();
  if (cpu_options.matrix_library != MatrixLibrary::libtorch) {
    cpu::require_available(cpu_options.matrix_library);
    cpu::install_matrix_products();
  }
  active_tuning = cpu_options;
  // at::set_num_threads would reach the program's other threads, and empty oneDNN's cache.
  if (cpu_options.threads == 0 || cpu_options.threads == at::get_num_threads()) return;
  outer_threads_ = at::get_num_threads();
  omp_set_num_threads(cpu_options.threads);
  outer_mkl_threads_ = set_mkl_threads(cpu_options.threads);
}

CpuOptionsGuard::~CpuOptionsGuard() {
  active_tuning = outer_;
  if (outer_threads_ == 0) return;
  omp_set_num_threads(outer_threads_);
  set_mkl_threads(outer_mkl_threads_);
}

}  // namespace deepshard::device
