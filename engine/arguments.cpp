#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/arguments.h>

namespace deepshard::engine {

at::Tensor place_tensor(at::Device to, const at::Tensor& tensor) {
  return tensor.defined() ? device::move_to(tensor, to, tensor.scalar_type()) : tensor;
}

}  // namespace deepshard::engine
