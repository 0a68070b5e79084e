#pragma once

#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/torch_ext/execution_context.h>

#include <memory>

namespace torch::autograd {
class SavedVariable;
}

namespace deepshard::torch_ext {

/// A back end makes autograd call a PackHook. LibTorch's own stack of hooks holds only Python
/// objects, so a C++ process and a Python process need different back ends.
class SavedTensorBackend {
 public:
  virtual ~SavedTensorBackend() = default;

  /// Until the matching `pop`, autograd must hand `pack` each tensor that it saves on this thread.
  /// Calls nest. Throws Error if this process does not allow it.
  virtual void push(const PackHook& pack) = 0;
  virtual void pop() noexcept = 0;

  /// Returns whether the tensor's hooks are other than this back end's. Those may allow only one
  /// unpacking, as those of `torch.utils.checkpoint` do.
  virtual bool has_foreign_hooks(const torch::autograd::SavedVariable& /*saved*/) const {
    return false;
  }

  /// A recomputation ends early by an exception. If the C++ one could not cross the frames of the
  /// model's language, this throws one that can.
  virtual void unwind() const {}
};

/// Returns the default back end, for a C++ process. It replaces LibTorch's default autograd engine
/// by one that supplies hooks.
SavedTensorBackend& autograd_engine_backend();
SavedTensorBackend& saved_tensor_backend();

/// Sets the process's back end, which must outlive its use, and returns the previous one.
SavedTensorBackend& set_saved_tensor_backend(SavedTensorBackend& backend);

/// Corresponds to `torch.autograd.graph.saved_tensors_hooks`. Autograd keeps the function that
/// `pack` returns for as long as it would have kept the tensor, and no longer checks that tensor
/// for in-place edits. A backward pass that starts under the guard stays on this thread.
class SavedTensorHooksGuard {
 public:
  explicit SavedTensorHooksGuard(PackHook pack);
  ~SavedTensorHooksGuard() { backend_.pop(); }
  SavedTensorHooksGuard(const SavedTensorHooksGuard&) = delete;
  SavedTensorHooksGuard& operator=(const SavedTensorHooksGuard&) = delete;

 private:
  PackHook pack_;
  SavedTensorBackend& backend_;
  ContextGuard context_;
  BackwardThreadGuard thread_{false};
};

/// Describes the backward pass that this thread is working for.
struct BackwardState {
  static BackwardState current();

  int id;  ///< negative if there is none
  bool keeps_graph;
  bool accumulates;  ///< into every leaf's `.grad`, unlike `autograd::grad`
  const void* node;
};

/// Runs `callback` at the end of the running backward pass.
void after_backward(std::function<void()> callback);

}  // namespace deepshard::torch_ext
