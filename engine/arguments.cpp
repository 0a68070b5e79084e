#include <deepshard/device/pinned.h>
#include <deepshard/engine/arguments.h>

namespace deepshard::engine {

at::Tensor place_tensor(const Placement& to, const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const at::ScalarType own = tensor.scalar_type();
  return device::move_to(tensor, to.device,
                         tensor.is_floating_point() ? to.floating_type.value_or(own) : own);
}

}  // namespace deepshard::engine
