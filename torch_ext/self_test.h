#pragma once

#include <initializer_list>

namespace deepshard::torch_ext {

/// The parts of LibTorch's internals that deepshard relies on. docs/design/libtorch-hooks.md says
/// which of them LibTorch supports.
enum class Hook {
  execution_context,
  dispatch_modes,
  backend_kernels,
  saved_tensor_hooks,
  backward_pass,
  storages,
  version_counters,
  cpu_allocator,
  flop_counter,
};

/// Tries each hook on tiny tensors, once in a process, which also installs it. Throws Error, naming
/// the hook, if this LibTorch does not behave as deepshard needs.
void self_test(std::initializer_list<Hook> hooks);

}  // namespace deepshard::torch_ext
