#pragma once

#include <deepshard/device/accelerator.h>
#include <deepshard/kernels/gpu/tasks.h>

namespace deepshard::kernels {

/// Returns the kernels' tag for this type, or nothing if they do not compute in it.
std::optional<gpu::Type> element_type(at::ScalarType type);
/// Whether the accelerator's kernels can read and write this tensor.
bool fits_accelerator(const at::Tensor& tensor);
/// Whether they can after it has been made contiguous.
bool has_accelerator_type(const at::Tensor& tensor);
/// Returns the type tag of a tensor that passes `has_accelerator_type`.
gpu::Type element_type_of(const at::Tensor& tensor);

/// Queues a kernel on the current stream. The footprint may have undefined tensors, but its first
/// written one names the device.
void launch(const gpu::Task& task, int64_t blocks, const device::Accelerator::Footprint& footprint);

}  // namespace deepshard::kernels
