#include <c10/core/DeviceGuard.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/streams.h>

namespace deepshard::device {
namespace {

const Accelerator* other_accelerator = nullptr;

}  // namespace

const Accelerator* accelerator() {
  return other_accelerator != nullptr ? other_accelerator : built_in_accelerator();
}

void install_accelerator(const Accelerator& other) { other_accelerator = &other; }

const Accelerator* accelerator_of(c10::Device where) {
  const Accelerator* known = accelerator();
  return known != nullptr && known->type() == where.type() ? known : nullptr;
}

std::optional<grid::Type> grid_type(at::ScalarType type) {
  if (type == at::kFloat) return grid::Type::fp32;
  if (type == at::kBFloat16) return grid::Type::bf16;
  return type == at::kHalf ? std::optional(grid::Type::fp16) : std::nullopt;
}

bool fits_accelerator(const at::Tensor& tensor) {
  return accelerator_of(tensor.device()) != nullptr && tensor.is_contiguous() &&
         grid_type(tensor.scalar_type());
}

grid::Type grid_type_of(const at::Tensor& tensor) {
  return grid_type(tensor.scalar_type()).value();  // NOLINT(bugprone-unchecked-optional-access)
}

void launch(const grid::Task& task, int64_t blocks, const Accelerator::Footprint& footprint) {
  const c10::Device where = footprint.written.front().device();
  const Stream stream = current_stream(where);
  if (blocks == 0 || !stream) return;
  const c10::DeviceGuard on_device(where);
  accelerator_of(where)->launch(task, blocks, footprint, *stream);
}

}  // namespace deepshard::device
