#pragma once

#include <deepshard/common/range.h>
#include <deepshard/kernels/cpu/attention.h>
#include <deepshard/kernels/cpu/gemm/gemm.h>

#include <vector>

namespace deepshard::kernels::cpu {

/// One head of one sample, or of one of the examples that are packed into it.
struct AttentionHead {
  /// Lists them in the order in which dropout draws their masks.
  static std::vector<AttentionHead> all_of(const Attention& call);

  /// Returns this head's rows of a [samples, heads, length, ...] tensor. If that has fewer heads,
  /// they are the ones that this head shares.
  Matrix rows_of(const at::Tensor& tensor) const;

  int64_t sample;
  int64_t head;
  int64_t heads;
  int64_t first_token;
  int64_t queries;
  int64_t keys;
};

/// Knows which keys each query sees, and applies the cap and the masks to its scores.
class ScoreMasker {
 public:
  explicit ScoreMasker(const Attention& call);

  /// Returns a range that has every key which one of these queries sees. Its ends are multiples of
  /// kLanePadding, so it may reach past the last key.
  Range keys_seen_by(const AttentionHead& head, Range queries) const;

  /// Edits a query's products with `keys`, and returns the factor that then makes them its scores.
  /// With a cap, `slopes` gets the cap's derivative.
  float apply(const AttentionHead& head, int64_t query, Range keys, float* products,
              float* slopes) const;

 private:
  struct Row {
    Range keys;
    bool is_masked;  ///< the mask is not 0 for all of them
  };

  Row row_of(const AttentionHead& head, int64_t query) const;

  const Attention& call_;
  std::vector<Row> mask_rows_;
  std::array<int64_t, 3> mask_steps_{};  // within `mask_rows_`, by sample, head and query
};

}  // namespace deepshard::kernels::cpu
