#pragma once

#include <deepshard/torch_ext/allocator/arena.h>

namespace deepshard::torch_ext {

/// Wraps LibTorch's CPU allocator, once. Threads without CpuOptions::caching_allocator are passed
/// on to the allocator that was there before.
void install_allocator();

/// Where cached tensors live. It is never destroyed, because tensors may outlive any engine.
Arena& tensor_arena();

}  // namespace deepshard::torch_ext
