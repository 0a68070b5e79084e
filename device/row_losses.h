#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::device {

/// The cross-entropy of each row of `logits`, in fp32, for a matrix that `fits_accelerator`. It
/// makes no fp32 copy of them, and its backward writes their gradient in one pass. Columns from
/// `classes` on are padding, and each target must be below that.
at::Tensor row_losses(const at::Tensor& logits, int64_t classes, const at::Tensor& targets);

}  // namespace deepshard::device
