#pragma once

#include <deepshard/models/language_model.h>
#include <deepshard/models/token_split.h>

namespace deepshard::models {

/// Says how the tokens of a micro-batch divide into examples, which do not attend to each other.
struct ExampleLayout {
  /// `given` is undefined, or as `lengths`. Throws Error unless `ids` is [rows, length], the
  /// lengths fit it, and each example fits into `positions` after `before` earlier tokens.
  static ExampleLayout of(const at::Tensor& ids, const at::Tensor& given, int64_t before,
                          int64_t positions);

  int64_t rows;
  int64_t length;
  /// The lengths of the examples that fill a single row, or of the one at the start of each row.
  /// If it is empty, each row is an example.
  std::vector<int64_t> lengths{};
  int64_t before = 0;  ///< the tokens in the KV cache
  TokenSplit split{};

  bool is_packed() const { return rows == 1 && lengths.size() > 1; }
  // With a split, these two return only the tokens of this rank of the sequence group, as one row.

  /// Returns each token's position within its example, as [1, length].
  at::Tensor positions(at::Device where) const;
  /// Returns the length of each token's example, in a tensor that broadcasts to [rows, length].
  at::Tensor text_lengths(at::Device where) const;
  /// Returns which of this rank's activations are not padding, or nothing if all are real tokens.
  at::Tensor real_tokens(at::Device where) const;
};

struct AttentionOptions {
  double dropout;
  double scale;
  int64_t window;      ///< how many tokens a query sees, including itself; 0 is all
  double cap;          ///< a soft cap on the scores, or 0
  const Group& ranks;  ///< the ranks that split the heads
};

/// Computes causal attention over [rows, heads, length, size], where several query heads may share
/// a key head. Returns [tokens, heads x size]. `cache` may be null. With a split, the arguments
/// have one row, and they and the result have only the tokens of this rank of the sequence group.
at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const ExampleLayout& layout, const AttentionOptions& options,
                  KVCache::Layer* cache);

}  // namespace deepshard::models
