#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace deepshard::zero {

/// Predicts the next uses of buckets from the last cycle of forward and backward. Its answers
/// depend only on the uses that it has heard of, so ranks that do the same get the same.
class PrefetchTrace {
 public:
  /// Elements, by bucket.
  explicit PrefetchTrace(std::vector<int64_t> sizes);

  /// If this is not the expected use, predictions go on from the bucket's next place in the cycle.
  void use(size_t bucket);
  /// What has been used since the last call becomes the prediction.
  void end_cycle();

  /// The expected uses, from the next one on.
  std::span<const size_t> ahead() const { return std::span(cycle_).subspan(next_); }
  /// The elements that will be used before the bucket is. Empty if it is not expected.
  std::optional<int64_t> distance_to(size_t bucket) const;

  /// For a pass that no backward follows, and that must leave no trace.
  struct Position {
    size_t next;
    size_t seen;
  };
  Position position() const { return {next_, seen_.size()}; }
  void return_to(Position position);

 private:
  std::vector<int64_t> sizes_;
  std::vector<size_t> cycle_;
  std::vector<int64_t> before_{0};           // elements, by place in the cycle
  std::vector<std::vector<size_t>> places_;  // by bucket
  size_t next_ = 0;
  std::vector<size_t> seen_;
};

}  // namespace deepshard::zero
