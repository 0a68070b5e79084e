#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace deepshard::torch_ext {

/// Counts the FLOPs of the thread that created it, backward passes included, while it lives. Only
/// matmuls, convolutions, attention and fused recurrent layers count; a multiplication and an
/// addition are two operations. Only one counter in a process is active at a time; the callbacks of
/// any other are never called.
class FlopCounter {
 public:
  struct Callbacks {
    std::function<void(const at::Tensor&)> input;  ///< called with each tensor argument
    std::function<void(double)> flops;             ///< called after that operator's inputs
  };

  explicit FlopCounter(Callbacks callbacks);
  ~FlopCounter();
  FlopCounter(const FlopCounter&) = delete;
  FlopCounter& operator=(const FlopCounter&) = delete;

 private:
  Callbacks callbacks_;
  uint64_t handle_ = 0;
};

}  // namespace deepshard::torch_ext
