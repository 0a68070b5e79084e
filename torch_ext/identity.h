#pragma once

// These ids let tensors and storages be keys. An id is unique only while its object, or a weak
// reference to it, lives.
#include <ATen/core/Tensor.h>

namespace deepshard::torch_ext {

using TensorId = void*;
using StorageId = const void*;

/// Weak references keep an id unique without keeping any memory alive.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// Corresponds to Python's `id(tensor)`. It is also the key of a `torch::optim` optimizer's state.
inline TensorId tensor_id(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

inline StorageId storage_id(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }
inline StorageId storage_id(const WeakStorage& storage) { return storage._unsafe_get_target(); }
/// Returns null for a tensor without a storage. It never touches the data.
inline StorageId storage_id(const at::Tensor& tensor) {
  return storage_id(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

inline WeakTensor weak_tensor(const at::Tensor& tensor) {
  return WeakTensor(tensor.getIntrusivePtr());
}
inline WeakStorage weak_storage(const at::Tensor& tensor) {
  return tensor.storage().getWeakStorageImpl();
}

}  // namespace deepshard::torch_ext
