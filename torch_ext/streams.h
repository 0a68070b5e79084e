#pragma once

// These functions work on any type of accelerator. On a CPU they return nothing, or do nothing.
#include <c10/core/Stream.h>

#include <optional>

namespace deepshard::torch_ext {

void set_device(c10::Device device);
std::optional<c10::Stream> current_stream(c10::Device device);
/// Creates a stream. One with a lower `priority` runs first.
std::optional<c10::Stream> new_stream(c10::Device device, int priority = 0);
void synchronize_device(c10::Device device);

}  // namespace deepshard::torch_ext
