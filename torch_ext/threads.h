#pragma once

namespace deepshard::torch_ext {

/// Sets how many threads LibTorch's CPU operators use while it lives, for this thread alone.
/// `at::set_num_threads` would reach the application's other threads, and empty oneDNN's cache.
class NumThreadsGuard {
 public:
  /// A count of 0 changes nothing.
  explicit NumThreadsGuard(int threads);
  ~NumThreadsGuard();
  NumThreadsGuard(const NumThreadsGuard&) = delete;
  NumThreadsGuard& operator=(const NumThreadsGuard&) = delete;

 private:
  int outer_threads_ = 0;  // 0 if the guard has changed nothing
  int outer_mkl_threads_ = 0;
};

/// Makes this thread's operators single-threaded. Background threads call it, because the other
/// threads are busy with training.
void use_single_thread();

}  // namespace deepshard::torch_ext
