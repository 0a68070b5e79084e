#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <deepshard/config_schemas/config.h>

#include <functional>
#include <memory>
#include <thread>

namespace deepshard {
class Group;
namespace device {
class DeferredAsserts;
}
namespace activation {
class CheckpointScope;
}
}  // namespace deepshard

namespace deepshard::torch_ext {

class DispatchMode;

/// These options say how LibTorch's operators run on the CPU. The defaults change nothing.
struct CpuOptions {
  bool caching_allocator = false;
  MatrixLibrary matrix_library = MatrixLibrary::libtorch;
  bool fused_kernels = false;
  int threads = 0;  ///< 0 leaves the thread count unchanged
  /// Whether memory use must follow from the shapes alone, so that a budget can be planned.
  bool has_budget = false;
};

/// These options say how the built-in models divide a micro-batch's tokens.
struct SequenceOptions {
  std::shared_ptr<const Group> group{};  ///< null without sequence parallelism
  bool in_tensor_group = false;          ///< Megatron's sequence parallelism
  int64_t tiles = 1;
};

/// These correspond to the two functions of `torch.autograd.graph.saved_tensors_hooks`. Packing a
/// tensor returns the function that unpacks it.
using UnpackHook = std::function<at::Tensor()>;
using PackHook = std::function<UnpackHook(const at::Tensor&)>;

/// The objects that follow one running pass. They live on its thread's stack, so other threads and
/// recomputations do not inherit them.
struct PassState {
  std::thread::id thread{};
  c10::SmallVector<DispatchMode*, 2> observers{};  ///< the outermost first
  DispatchMode* matmul_mode = nullptr;
  /// A checkpointed region's mode for the `matmul` level inside the output head.
  DispatchMode* head_mode = nullptr;
  const PackHook* pack_hook = nullptr;
  activation::CheckpointScope* checkpoint_scope = nullptr;
  /// This is set during the recomputation of a checkpointed region that differentiates through its
  /// inner regions. Those then drop nothing, because their own recomputations would see the
  /// buffers' current values, not the earlier ones.
  bool keeps_saved_tensors = false;
};

/// Holds every setting of deepshard's that changes what an operator does. It is stored in
/// LibTorch's own thread-local state, like grad mode, so autograd's threads inherit it and a
/// ContextSnapshot restores all of it. A new setting needs only a field here.
struct ExecutionContext {
  /// The reference is valid until the innermost ContextGuard of this thread ends.
  static const ExecutionContext& current();

  CpuOptions cpu;
  SequenceOptions sequence;
  std::shared_ptr<DispatchMode> parameter_mode;
  std::shared_ptr<DispatchMode> linear_mode;
  std::shared_ptr<DispatchMode> dtype_mode;
  int linear_backward_id = -1;  ///< the backward pass, if any, in which `linear_mode` was set
  std::shared_ptr<device::DeferredAsserts> asserts;  ///< null if asserts are checked at once
  bool checkpointing = true;                         ///< false makes `checkpoint` a plain call
  /// The weight of this rank's loss in the mean over all ranks. The gradients in the graph do not
  /// include it.
  double loss_weight = 1;
  std::thread::id owner;  ///< read it through `owner_thread`
  PassState pass;         ///< read it through `current_pass`
};

inline const CpuOptions& current_cpu_options() { return ExecutionContext::current().cpu; }
/// Returns the state of this thread's pass, which is empty if another thread set the context.
const PassState& current_pass();
/// Returns the application's thread that this one works for. On autograd's threads, that is the
/// thread that called backward.
std::thread::id owner_thread();

/// Changes the context of this thread while it lives. Guards must end in the reverse order of their
/// creation.
class ContextGuard {
 public:
  explicit ContextGuard(c10::function_ref<void(ExecutionContext&)> change);

 private:
  c10::DebugInfoGuard slot_;
};

}  // namespace deepshard::torch_ext
