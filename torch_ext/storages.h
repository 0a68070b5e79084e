#pragma once

#include <ATen/core/Tensor.h>

#include <string>

// A storage keeps its identity when its memory changes, so every view and saved tensor follows.
namespace deepshard::torch_ext {

/// Points the storage at the contiguous `memory`, which it keeps alive.
void rebind_storage(const c10::Storage& storage, const at::Tensor& memory);

/// Rebinds the storage as `rebind_storage` does, and its tensors no longer count as sharded.
void rebind_storage_permanently(const c10::Storage& storage, const at::Tensor& memory);

/// Frees the storage's memory, but keeps its size. Any access to its data then throws an error with
/// the message `why`.
void free_storage(const c10::Storage& storage, const std::string& why);

/// Whether `free_storage` has freed the tensor's storage, and nothing has rebound it since.
bool is_freed(const at::Tensor& tensor);

/// Whether the tensor's storage has ever been freed, and not permanently rebound since, like that
/// of a parameter at ZeRO stage 3. Its memory comes and goes, so only operators may read it.
bool is_sharded(const at::Tensor& tensor);

/// Whether two tensors have the same storage. Unlike `is_alias_of`, it does not touch the data.
bool shares_storage(const at::Tensor& a, const at::Tensor& b);

/// Returns a tensor that is shaped as `like` is, on a new storage that has no memory yet. `options`
/// overrides its type and its device.
at::Tensor unallocated_like(const at::Tensor& like, at::TensorOptions options);

/// Whether the tensor's elements are exactly those of its storage.
bool fills_its_storage(const at::Tensor& tensor);

}  // namespace deepshard::torch_ext
