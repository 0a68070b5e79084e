#pragma once

#include <ATen/core/Tensor.h>

#include <string>

// A storage keeps its identity when its memory changes, so every view and saved tensor follows.
namespace deepshard::device {

/// Makes the storage a window on the contiguous `memory`, which it keeps alive.
void point_at(const c10::Storage& storage, const at::Tensor& memory);

/// Likewise, for good: it is no longer intermittent.
void settle_at(const c10::Storage& storage, const at::Tensor& memory);

/// Takes its memory away, but not its size. Any access to its data then throws, with `why`.
void withhold(const c10::Storage& storage, const std::string& why);

bool is_withheld(const at::Tensor& tensor);

/// Whether it has been withheld, and not settled since: its memory comes and goes, so only
/// operators may read it.
bool is_intermittent(const at::Tensor& tensor);

/// Unlike `is_alias_of`, it does not touch the data.
bool have_one_storage(const at::Tensor& a, const at::Tensor& b);

/// A tensor like `model` on a storage of its own, of this type, which has no memory yet.
at::Tensor hollow_like(const at::Tensor& model, at::ScalarType type);

/// Whether the tensor's elements are exactly those of its storage.
bool fills_its_storage(const at::Tensor& tensor);

}  // namespace deepshard::device
