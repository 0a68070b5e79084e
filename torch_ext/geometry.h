#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/identity.h>

#include <memory>
#include <optional>
#include <vector>

// Tensors as views of memory. Nothing here is recorded by autograd.
namespace deepshard::torch_ext {

/// Whether the tensor is a strided view of one storage, unlike sparse or quantized ones.
bool has_plain_storage(const at::Tensor& tensor);

/// How such a tensor reads its storage.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor);
  bool operator==(const Geometry&) const = default;

  /// A new tensor that reads the whole storage of `bytes` in this way.
  at::Tensor over(const at::Tensor& bytes) const;

  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  at::ScalarType type;
  bool conjugate;
  bool negative;
};

/// Recognises the tensors that view the same elements as this one does now. It keeps no memory.
class Location {
 public:
  explicit Location(const at::Tensor& tensor);
  bool holds(const at::Tensor& tensor) const;
  /// The tensor that it was made from; undefined if that is gone.
  at::Tensor origin() const;

  /// Only for a plain storage.
  struct View {
    WeakStorage storage;
    Geometry geometry;
  };
  const std::optional<View>& view() const { return view_; }

 private:
  WeakTensor tensor_;
  std::optional<View> view_;
};

/// The whole storage of a tensor, as bytes.
at::Tensor storage_bytes(const at::Tensor& tensor);
at::Tensor storage_bytes(const c10::Storage& storage);

/// The same flat bytes as a storage of their own, which keeps `owner` for as long as it lives.
at::Tensor with_owner(const at::Tensor& bytes, std::shared_ptr<const void> owner);

/// Another tensor for the same elements, outside any graph. If it needs a gradient and is not a
/// leaf, it may be edited in place.
at::Tensor detached_alias(const at::Tensor& tensor, bool requires_grad, bool leaf);

/// Equal for equal bytes on the same kind of device, and otherwise almost never.
uint64_t fingerprint(const at::Tensor& bytes);
/// The same, as a Long on their device, so that the host need not wait for it.
at::Tensor fingerprint_in_place(const at::Tensor& bytes);

/// A fingerprint of up to 64 spread elements, which costs next to nothing. It is 0 unless the
/// tensor is plain CPU memory.
uint64_t sampled_hash(const at::Tensor& tensor);

/// The bytes of a tensor's elements, in row-major order.
at::Tensor element_bytes(const at::Tensor& tensor);

}  // namespace deepshard::torch_ext
