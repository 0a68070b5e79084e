#pragma once

// Dispatch modes are the one way in which deepshard intercepts an operator.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/operator_call.h>

#include <optional>

namespace deepshard::torch_ext {

/// Intercepts operator calls, like Python's TorchDispatchMode. A DispatchModeGuard activates it.
class DispatchMode {
 public:
  virtual ~DispatchMode() = default;

  /// Must call `call.run` or `call.set_result`, or throw. The mode does not see the operators that
  /// it uses itself, nor those that the call is made of.
  virtual void dispatch(OperatorCall& call) = 0;

  /// At the `matmul` level, whether it has the next call's result, which then costs no FLOPs.
  virtual bool has_next_result() const { return false; }
};

/// The levels at which a mode can intercept a call, in the order in which the call passes them.
/// Each level has one mode, except for `observe`.
enum class DispatchLevel {
  parameters,  ///< every operator, first: ZeRO stage 3 gathers what it reads
  observe,     ///< every operator, the outermost mode first: tracing and checking
  linear,      ///< every operator: FP8 computes linear layers
  dtype,       ///< those named to `intercept_dtypes`, just above autocast and autograd: casts
  matmul,      ///< matmuls, convolutions and attention, below autograd: selective checkpointing
};

/// Sets the mode of a level while it lives, or turns that level off if `mode` is null. At `observe`
/// it adds the mode to the active ones.
class DispatchModeGuard {
 public:
  /// A recomputation inherits the mode, and so shares its ownership.
  DispatchModeGuard(DispatchLevel level, const std::shared_ptr<DispatchMode>& mode);
  /// This form does not own the mode. It is for a mode that lives for ever, or for the levels that
  /// belong to one pass: `observe` and `matmul`.
  DispatchModeGuard(DispatchLevel level, DispatchMode* mode);
  explicit DispatchModeGuard(DispatchMode& observer)
      : DispatchModeGuard(DispatchLevel::observe, &observer) {}
  ~DispatchModeGuard();
  DispatchModeGuard(const DispatchModeGuard&) = delete;
  DispatchModeGuard& operator=(const DispatchModeGuard&) = delete;

 private:
  struct Key {
    c10::DispatchKey key;
    bool was_included;
    bool was_excluded;
  };

  ContextGuard context_;
  std::optional<Key> enabled_;
};

/// Hides this thread's operators from the `parameters`, `observe` and `linear` levels while it
/// lives. The engine runs its own operators under one, because a recomputation would not repeat
/// them.
class NoDispatchGuard {
 public:
  NoDispatchGuard();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

/// Returns the mode at the `linear` level, or null. A backward pass that began under that mode does
/// not use it.
DispatchMode* current_linear_mode();

/// Sends the `wanted` operators to the `dtype` level from now on. All others skip it at no cost.
void intercept_dtypes(c10::function_ref<bool(const c10::OperatorName&)> wanted);

/// Tells the observers that this flat tensor is about to be written through raw memory.
void declare_write(const at::Tensor& flat);

}  // namespace deepshard::torch_ext
