#pragma once

#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/threads.h>

namespace deepshard::kernels {

/// Runs this thread's CPU operators with these options while it lives.
class CpuOptionsGuard {
 public:
  /// Throws Error if the matrix library is not available.
  explicit CpuOptionsGuard(const torch_ext::CpuOptions& options);

 private:
  torch_ext::ContextGuard context_;
  torch_ext::NumThreadsGuard threads_;
};

}  // namespace deepshard::kernels
