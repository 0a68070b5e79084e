#pragma once

#include <ATen/core/Tensor.h>

// Cross-entropy without an fp32 copy of the logits, on an accelerator's kernels or the CPU's.
namespace deepshard::kernels {

/// Whether they can compute with this tensor's type and device.
bool fits_loss_kernels(const at::Tensor& tensor);

/// A contiguous matrix. Columns from `classes` on are padding, and each target must be below that.
struct Predictions {
  at::Tensor logits;
  int64_t classes;
  at::Tensor targets;
};

/// The cross-entropy of each row, in fp32. With `expendable`, backward may write the logits'
/// gradient over them.
at::Tensor row_losses(const Predictions& rows, bool expendable = false);

// The two passes, outside autograd.

at::Tensor log_sum_exps(const Predictions& rows);
/// Of the sum of the rows' losses, each times its factor. `out` may be the logits.
void write_loss_gradient(const Predictions& rows, const at::Tensor& log_sums,
                         const at::Tensor& factors, const at::Tensor& out);

/// The same with operators, for a backward pass that is itself to be differentiated.
at::Tensor differentiable_loss_gradient(const Predictions& rows, const at::Tensor& factors);

}  // namespace deepshard::kernels
