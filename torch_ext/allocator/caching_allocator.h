#pragma once

#include <deepshard/torch_ext/allocator/arena.h>

namespace deepshard::torch_ext {

/// Wraps LibTorch's CPU allocator, once per process. Threads without CpuOptions::caching_allocator
/// keep using the previous allocator.
void install_allocator();

/// Returns the arena that the caching allocator uses. It is never destroyed, because tensors may
/// outlive any engine.
Arena& tensor_arena();

}  // namespace deepshard::torch_ext
