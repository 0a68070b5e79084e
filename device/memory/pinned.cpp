#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::device {

at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type) {
  return at::empty(sizes, at::dtype(type).pinned_memory(true));
}

at::Tensor move_to(const at::Tensor& tensor, at::Device where, at::ScalarType type) {
  if (!tensor.is_cpu() || accelerator_of(where) == nullptr ||
      !torch_ext::has_plain_storage(tensor) || tensor.requires_grad())
    return tensor.to(where, type);
  return at::empty_like(tensor, at::dtype(type).pinned_memory(true))
      .copy_(tensor)
      .to(where, type, /*non_blocking=*/true);
}

}  // namespace deepshard::device
