#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <deepshard/activation/store/tensor_packer.h>
#include <deepshard/device/memory/pool.h>

namespace deepshard::activation {
namespace {

/// Returns the geometry of the elements as they are stored, without repeats.
torch_ext::Geometry stored_part(torch_ext::Geometry geometry,
                                const std::vector<int64_t>& distinct) {
  geometry.sizes = distinct;
  geometry.conjugate = false;
  geometry.negative = false;
  return geometry;
}

}  // namespace

TensorPacker::TensorPacker(const at::Tensor& tensor)
    : geometry_(tensor), distinct_(geometry_.sizes), element_size_(tensor.element_size()) {
  for (size_t d = 0; d < distinct_.size(); ++d) {
    if (geometry_.strides[d] == 0) distinct_[d] = 1;
    span_ += (distinct_[d] - 1) * geometry_.strides[d];
  }
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  geometry_.offset = static_cast<int64_t>(address % device::Pool::kAlignment) / element_size_;
  lead_ = geometry_.offset * element_size_;
  compact_ = span_ > c10::multiply_integers(distinct_);
}

at::Tensor TensorPacker::pack(const at::Tensor& tensor) const {
  const at::Tensor storage = torch_ext::storage_bytes(tensor);
  if (compact_)
    return torch_ext::element_bytes(
        stored_part(torch_ext::Geometry(tensor), distinct_).over(storage));
  return storage.narrow(0, tensor.storage_offset() * element_size_, span_ * element_size_);
}

at::Tensor TensorPacker::unpack(const at::Tensor& buffer) const {
  if (!compact_) return geometry_.over(buffer);
  const torch_ext::Geometry spread = stored_part(geometry_, distinct_);
  torch_ext::Geometry packed = spread;
  packed.strides = at::IntArrayRef(c10::contiguous_strides(distinct_)).vec();
  packed.offset = 0;
  const at::Tensor storage = at::empty({lead_ + span_ * element_size_}, buffer.options());
  spread.over(storage).copy_(packed.over(buffer));
  return geometry_.over(storage);
}

}  // namespace deepshard::activation
