#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/identity.h>

#include <memory>
#include <optional>
#include <vector>

// This header treats tensors as views of memory. Nothing here is recorded by autograd.
namespace deepshard::torch_ext {

/// Whether the tensor is a strided view of one storage, unlike sparse or quantized ones.
bool has_plain_storage(const at::Tensor& tensor);

/// Describes how a strided tensor reads its storage.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor);
  bool operator==(const Geometry&) const = default;

  /// Returns a new tensor with this geometry on the entire storage of `bytes`.
  at::Tensor over(const at::Tensor& bytes) const;

  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  at::ScalarType type;
  bool conjugate;
  bool negative;
};

/// Recognises the tensors that view the same elements as the given one does now. It keeps no memory
/// alive.
class Location {
 public:
  explicit Location(const at::Tensor& tensor);
  bool holds(const at::Tensor& tensor) const;
  /// Returns the tensor that this was made from, or an undefined tensor if that is gone.
  at::Tensor origin() const;

  /// Only a tensor with a plain storage has a View.
  struct View {
    WeakStorage storage;
    Geometry geometry;
  };
  const std::optional<View>& view() const { return view_; }

 private:
  WeakTensor tensor_;
  std::optional<View> view_;
};

/// Returns the entire storage of a tensor, as bytes.
at::Tensor storage_bytes(const at::Tensor& tensor);
at::Tensor storage_bytes(const c10::Storage& storage);

/// Wraps the flat `bytes` in a new storage, without a copy. That storage keeps `owner` alive.
at::Tensor with_owner(const at::Tensor& bytes, std::shared_ptr<const void> owner);

/// Returns another tensor for the same elements, detached from the original's graph. If it requires
/// a gradient and is not a leaf, it may be edited in place.
at::Tensor detached_alias(const at::Tensor& tensor, bool requires_grad, bool leaf);

/// Returns a hash that is equal for equal bytes on the same kind of device, and otherwise almost
/// never.
uint64_t fingerprint(const at::Tensor& bytes);
/// Returns the `fingerprint` as an int64 tensor on the device of `bytes`, so that the host need not
/// wait for it.
at::Tensor fingerprint_on_device(const at::Tensor& bytes);

/// Returns a hash of up to 64 elements from all over the tensor, which costs next to nothing. It is
/// 0 unless the tensor is plain CPU memory.
uint64_t sampled_hash(const at::Tensor& tensor);

/// Returns the bytes of a tensor's elements, in row-major order.
at::Tensor element_bytes(const at::Tensor& tensor);

}  // namespace deepshard::torch_ext
