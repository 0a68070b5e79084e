#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace deepshard::zero {

/// Predicts the next uses of buckets from the last cycle of forward and backward. Its answers
/// depend only on the recorded uses, so ranks that do the same get the same answers.
class PrefetchTrace {
 public:
  /// `sizes` gives the number of elements in each bucket.
  explicit PrefetchTrace(std::vector<int64_t> sizes);

  /// Records a use. If it is not the expected one, predictions continue from the bucket's next
  /// place in the cycle.
  void use(size_t bucket);
  /// Makes the uses since the last call the new prediction.
  void end_cycle();

  /// Returns the expected uses, from the next one on.
  std::span<const size_t> ahead() const { return std::span(cycle_).subspan(next_); }
  /// Returns how many elements will be used before the bucket is, or nothing if it is not expected.
  std::optional<int64_t> distance_to(size_t bucket) const;

  /// A saved position undoes the uses of a pass that no backward follows, which must not affect the
  /// prediction.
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
