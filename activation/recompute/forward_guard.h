#pragma once

#include <deepshard/activation/recompute/op_tracer.h>
#include <deepshard/activation/recompute/region.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::activation {

/// While one is alive, this thread's work is traced as a checkpointed region's forward pass.
class ForwardGuard {
 public:
  /// The tensors that the region saves also keep `owner` alive, which may be null.
  ForwardGuard(CheckpointedRegion& region, bool selective, std::shared_ptr<void> owner = nullptr);

 private:
  OpTracer tracer_;
  torch_ext::SavedTensorHooksGuard saving_;
  torch_ext::DispatchModeGuard matmuls_;
  torch_ext::ContextGuard head_;
  torch_ext::DispatchModeGuard mode_guard_;
};

}  // namespace deepshard::activation
