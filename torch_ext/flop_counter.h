#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace deepshard::torch_ext {

/// While one lives, it hears of the operators of the thread that made it, backward passes included.
/// Only matrix products, convolutions, attention and fused recurrent layers count; a multiplication
/// and an addition are two operations. One can live in a process at a time; others hear nothing.
class FlopCounter {
 public:
  struct Callbacks {
    std::function<void(const at::Tensor&)> input;
    std::function<void(double)> flops;  ///< after that operator's inputs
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
