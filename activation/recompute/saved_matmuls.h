#pragma once

#include <deepshard/activation/store/store.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <deque>

namespace deepshard::activation {

/// Implements selective activation checkpointing, as a dispatch mode for the `matmul` level. It
/// saves the outputs of a region's matmuls and convolutions, and the recomputation reuses them.
class SavedMatmuls final : public torch_ext::DispatchMode {
 public:
  /// `store` counts the memory, and may be null.
  explicit SavedMatmuls(const ActivationStore* store) : store_(store) {}

  void dispatch(torch_ext::OperatorCall& call) override;

  /// Returns a mode that gives the outputs back in order. A second recomputation finds none.
  SavedMatmuls take();
  bool empty() const { return outputs_.empty(); }
  int64_t bytes() const;

 private:
  struct Output {
    at::Tensor tensor;  ///< undefined if it could not be saved
    device::MemoryTracker::TrackedBytes tracked;
  };

  const ActivationStore* store_;
  std::deque<Output> outputs_;
  bool recomputing_ = false;
};

}  // namespace deepshard::activation
