#pragma once

#include <deepshard/config_schemas/config.h>

#include <string>

namespace deepshard::device {

/// How LibTorch's own operators run on this thread. The default changes nothing.
struct CpuOptions {
  bool caching_allocator = false;
  MatrixLibrary matrix_library = MatrixLibrary::libtorch;
  bool fused_kernels = false;
  int threads = 0;  ///< 0 keeps the count
};

const CpuOptions& current_cpu_options();

class CpuOptionsGuard {
 public:
  /// Throws Error if the matrix library is not available.
  explicit CpuOptionsGuard(const CpuOptions& cpu_options);
  ~CpuOptionsGuard();
  CpuOptionsGuard(const CpuOptionsGuard&) = delete;
  CpuOptionsGuard& operator=(const CpuOptionsGuard&) = delete;

 private:
  CpuOptions outer_;
  int outer_threads_ = 0;  // 0 if it has not changed them
  int outer_mkl_threads_ = 0;
};

}  // namespace deepshard::device
