#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/backward_pass.h>

#include <functional>

namespace deepshard::device {

/// While one lives, what autograd saves on this thread is handed to `pack`. Autograd keeps the
/// function that `pack` returns for as long as it would have kept the tensor, and calls it to get
/// the tensor back. It no longer checks that tensor for in-place edits. A backward pass that starts
/// in the scope stays on this thread.
class SavedTensorHooksGuard {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorHooksGuard(Pack pack);
  ~SavedTensorHooksGuard();
  SavedTensorHooksGuard(const SavedTensorHooksGuard&) = delete;
  SavedTensorHooksGuard& operator=(const SavedTensorHooksGuard&) = delete;

  /// That of the innermost scope, or null.
  static const Pack* active();

 private:
  Pack pack_;
  const Pack* outer_;
  BackwardThreadGuard thread_{false};
};

/// The backward pass that this thread is working for.
struct BackwardState {
  static BackwardState current();

  int id;  ///< negative if there is none
  bool keeps_graph;
  bool accumulates;  ///< into every leaf's `.grad`, unlike `autograd::grad`
  const void* node;
};

}  // namespace deepshard::device
