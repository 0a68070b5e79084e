#pragma once

namespace deepshard::torch_ext {

/// Sets how many threads LibTorch's CPU operators use while it lives, for this thread alone.
/// `at::set_num_threads` would reach the application's other threads, and empty oneDNN's cache.
class NumThreadsGuard {
 public:
  /// 0 keeps the count.
  explicit NumThreadsGuard(int threads);
  ~NumThreadsGuard();
  NumThreadsGuard(const NumThreadsGuard&) = delete;
  NumThreadsGuard& operator=(const NumThreadsGuard&) = delete;

 private:
  int outer_threads_ = 0;  // 0 if it has not changed them
  int outer_mkl_threads_ = 0;
};

/// For a background thread: its operators will use no other threads, which are busy with training.
void stay_on_this_thread();

}  // namespace deepshard::torch_ext
