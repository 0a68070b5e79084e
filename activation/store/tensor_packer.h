#pragma once

#include <deepshard/torch_ext/geometry.h>

namespace deepshard::activation {

/// Packs a strided tensor into the fewest bytes that hold its elements. Unpacking restores the same
/// strides and alignment, since both decide which kernels run and how they round.
class TensorPacker {
 public:
  /// The tensor must have a plain storage and some elements.
  explicit TensorPacker(const at::Tensor& tensor);

  at::Tensor pack(const at::Tensor& tensor) const;
  /// Returns how many bytes of padding `unpack` expects before the packed ones.
  int64_t lead() const { return compact_ ? 0 : lead_; }
  /// Rebuilds the tensor. `buffer` must span an entire, aligned storage.
  at::Tensor unpack(const at::Tensor& buffer) const;

 private:
  torch_ext::Geometry geometry_;
  std::vector<int64_t> distinct_;  // the sizes, with 1 for expanded dimensions
  int64_t element_size_;
  int64_t span_ = 1;  // from the first element to the last
  int64_t lead_;
  bool compact_;  // the span has gaps, which are left out
};

}  // namespace deepshard::activation
