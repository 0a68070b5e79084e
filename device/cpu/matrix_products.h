#pragma once

#include <c10/core/DispatchKeySet.h>

namespace torch {
class Library;
}

namespace deepshard::device::cpu {

/// The keys that a kernel at BackendSelect passes a call on to.
inline c10::DispatchKeySet below(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Where such kernels are registered. It is never destroyed: another thread may be inside one.
torch::Library& new_library_below_autograd();

/// Routes LibTorch's fp32 and bf16 `mm` and `addmm` to the thread's CpuOptions::matrix_library,
/// once.
void install_matrix_products();

}  // namespace deepshard::device::cpu
