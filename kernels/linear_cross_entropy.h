#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::kernels {

/// A linear output layer, and what it should predict.
struct Head {
  at::Tensor hidden;  ///< [rows, width]
  at::Tensor weight;  ///< [classes, width], and perhaps rows of padding
  int64_t classes;
  at::Tensor targets;  ///< by row, each below `classes`
  at::Tensor ignored;  ///< by row
  double cap = 0;      ///< as in `soft_cap`
};

/// Returns `cap * tanh(logits / cap)`, or the logits themselves if `cap` is 0.
at::Tensor soft_cap(const at::Tensor& logits, double cap);

/// Whether `head_loss` can take these types, also under the current autocast.
bool fits_head_loss(const at::Tensor& hidden, const at::Tensor& weight);

/// Returns the most rows of logits that `head_loss` computes at a time.
int64_t head_block_rows(int64_t classes, int64_t element_size, bool on_accelerator);

/// Returns the sum of the cross-entropies of the rows that are not ignored, in fp32.
///
/// The logits are made a block at a time, and each block adds to both gradients at once, so nothing
/// is computed twice. That holds a gradient of the weight until backward; where the logits are
/// smaller than that, they are one block, and backward writes their gradient over them.
at::Tensor head_loss(const Head& head, std::optional<int64_t> rows_per_block = std::nullopt);

}  // namespace deepshard::kernels
