#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::device {

/// Allocates from LibTorch's pool of pinned memory, which reuses a block only when its copies have
/// ended.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type);

/// Works like `tensor.to(where, type)`, but the host does not wait for an accelerator. The caller
/// may reuse the tensor's memory at once.
at::Tensor move_to(const at::Tensor& tensor, at::Device where, at::ScalarType type);

}  // namespace deepshard::device
