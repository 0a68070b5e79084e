#include <c10/core/DeviceGuard.h>
#include <deepshard/device/streams.h>
#include <deepshard/kernels/gpu/launch.h>

namespace deepshard::kernels {

std::optional<gpu::Type> element_type(at::ScalarType type) {
  if (type == at::kFloat) return gpu::Type::fp32;
  if (type == at::kBFloat16) return gpu::Type::bf16;
  return type == at::kHalf ? std::optional(gpu::Type::fp16) : std::nullopt;
}

bool fits_accelerator(const at::Tensor& tensor) {
  return has_accelerator_type(tensor) && tensor.is_contiguous();
}

bool has_accelerator_type(const at::Tensor& tensor) {
  return device::accelerator_of(tensor.device()) != nullptr && tensor.layout() == at::kStrided &&
         element_type(tensor.scalar_type());
}

gpu::Type element_type_of(const at::Tensor& tensor) {
  return element_type(tensor.scalar_type()).value();  // NOLINT(bugprone-unchecked-optional-access)
}

void launch(const gpu::Task& task, int64_t blocks,
            const device::Accelerator::Footprint& footprint) {
  const c10::Device where = footprint.written.front().device();
  const device::Stream stream = device::current_stream(where);
  if (blocks == 0 || !stream) return;
  const c10::DeviceGuard on_device(where);
  device::accelerator_of(where)->launch(task, blocks, footprint, *stream);
}

}  // namespace deepshard::kernels
