#include <ATen/Parallel.h>
#include <deepshard/torch_ext/threads.h>
#include <dlfcn.h>
#include <omp.h>

namespace deepshard::torch_ext {
namespace {

/// MKL, if LibTorch has it, keeps a thread count of its own. Returns the previous count.
int set_mkl_threads(int threads) {
  static const auto set =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  return set != nullptr ? set(threads) : 0;
}

}  // namespace

NumThreadsGuard::NumThreadsGuard(int threads) {
  if (threads == 0 || threads == at::get_num_threads()) return;
  outer_threads_ = at::get_num_threads();
  omp_set_num_threads(threads);
  outer_mkl_threads_ = set_mkl_threads(threads);
}

NumThreadsGuard::~NumThreadsGuard() {
  if (outer_threads_ == 0) return;
  omp_set_num_threads(outer_threads_);
  set_mkl_threads(outer_mkl_threads_);
}

void use_single_thread() {
  at::get_num_threads();  // LibTorch would otherwise set this thread's count later
  omp_set_num_threads(1);
}

}  // namespace deepshard::torch_ext
