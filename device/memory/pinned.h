#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::device {

/// From LibTorch's pool of pinned memory, which takes a block back only when its copies have ended.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type);

/// As `tensor.to(where, type)`, but the host does not wait for an accelerator. The caller may reuse
/// the tensor's memory at once.
at::Tensor move_to(const at::Tensor& tensor, at::Device where, at::ScalarType type);

}  // namespace deepshard::device
