#pragma once

#include <ATen/core/Tensor.h>

// These functions compute cross-entropy without an fp32 copy of the logits, with an accelerator's
// kernels or the CPU's.
namespace deepshard::kernels {

/// Whether the loss kernels can compute with this tensor's type and device.
bool fits_loss_kernels(const at::Tensor& tensor);

/// A contiguous matrix of logits, and a target for each row. Columns from `classes` on are padding,
/// and each target must be below `classes`, except in `split_loss_terms`.
struct Predictions {
  at::Tensor logits;
  int64_t classes;
  at::Tensor targets;
};

/// Returns the cross-entropy of each row, in fp32. With `expendable`, backward may overwrite the
/// logits with their gradient.
at::Tensor row_losses(const Predictions& rows, bool expendable = false);

/// Returns what one rank adds to the cross-entropy over a split vocabulary, as [2, rows] in fp32:
/// each row's log-sum-exp, and its target's logit. `classes` may be 0. The logits have at least one
/// column.
at::Tensor split_loss_terms(const Predictions& rows);

/// Returns the sum of the cross-entropies of the targets that are not ignored, in fp32. `logits` is
/// [..., classes]. Returns nothing unless this thread's fused CPU kernels take the call.
std::optional<at::Tensor> sum_of_cross_entropies(const at::Tensor& logits,
                                                 const at::Tensor& targets, int64_t ignore_index);

/// Returns the log-sum-exp of each row, outside autograd.
at::Tensor log_sum_exps(const Predictions& rows);

/// Writes to `out` the logits' gradient for the sum of the rows' losses, each times its factor,
/// outside autograd. `out` may be the logits.
void write_loss_gradient(const Predictions& rows, const at::Tensor& log_sums,
                         const at::Tensor& factors, const at::Tensor& out);

/// Returns what `write_loss_gradient` writes, but computes it with operators, for a backward pass
/// that is itself to be differentiated.
at::Tensor differentiable_loss_gradient(const Predictions& rows, const at::Tensor& factors);

}  // namespace deepshard::kernels
