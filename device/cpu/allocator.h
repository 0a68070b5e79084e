#pragma once

#include <deepshard/device/cpu/arena.h>

namespace deepshard::device::cpu {

/// Wraps LibTorch's CPU allocator, once. Threads without CpuOptions::caching_allocator are passed
/// on to the allocator that was there before.
void install_allocator();

/// Where cached tensors live. It is never destroyed, because tensors may outlive any engine.
Arena& tensor_arena();

}  // namespace deepshard::device::cpu
