#pragma once

#include <ATen/core/Tensor.h>

#include <string>

// A storage keeps its identity when its memory changes, so every view and saved tensor follows.
namespace deepshard::torch_ext {

/// Makes the storage a window on the contiguous `memory`, which it keeps alive.
void rebind_storage(const c10::Storage& storage, const at::Tensor& memory);

/// Likewise, for good: it is no longer intermittent.
void rebind_storage_permanently(const c10::Storage& storage, const at::Tensor& memory);

/// Takes its memory away, but not its size. Any access to its data then throws, with `why`.
void free_storage(const c10::Storage& storage, const std::string& why);

bool is_freed(const at::Tensor& tensor);

/// Whether it has been withheld, and not settled since: its memory comes and goes, so only
/// operators may read it.
bool is_sharded(const at::Tensor& tensor);

/// Unlike `is_alias_of`, it does not touch the data.
bool shares_storage(const at::Tensor& a, const at::Tensor& b);

/// A tensor like `model` on a storage of its own, of this type, which has no memory yet.
at::Tensor unallocated_like(const at::Tensor& model, at::ScalarType type);

/// Whether the tensor's elements are exactly those of its storage.
bool fills_its_storage(const at::Tensor& tensor);

}  // namespace deepshard::torch_ext
