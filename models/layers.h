#pragma once

#include <deepshard/models/language_model.h>

namespace deepshard::models {

struct AttentionOptions {
  double dropout;
  double scale;
  const Group& ranks;  ///< that split the heads
};

/// Causal attention over [samples, heads, length, size], where several query heads may share a key
/// head. Returns [tokens, heads x size]. `past` may be null.
at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const AttentionOptions& options, Past::Layer* past);

/// Throws Error unless these are token ids that fit after `before` others.
void require_token_ids(const at::Tensor& inputs, int64_t before, int64_t positions);

at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation);

}  // namespace deepshard::models
