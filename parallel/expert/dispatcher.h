#pragma once

#include <deepshard/comm/group.h>

namespace deepshard::parallel {

/// Brings a row for each token and chosen expert to that expert's rank, and the results back.
class Dispatcher {
 public:
  /// Collective. `experts` is [tokens, top_k], and each rank holds `local_experts` of them. The
  /// host waits for it, since the sizes of the messages depend on it.
  Dispatcher(at::Tensor tokens, const at::Tensor& experts, int64_t local_experts, Group group);

  /// Collective. Returns the rows for this rank's experts, ordered by expert.
  at::Tensor dispatch() const;
  const std::vector<int64_t>& rows_by_expert() const { return rows_by_expert_; }
  /// Collective. Takes a result for each of those rows, and returns [tokens, top_k, width].
  at::Tensor collect(const at::Tensor& results) const;

 private:
  /// Sorts rows by their keys.
  struct Order {
    Order() = default;
    explicit Order(const at::Tensor& keys);

    at::Tensor sources;  ///< for each sorted row, where it was
    at::Tensor places;   ///< for each row, where it goes
  };

  at::Tensor tokens_;
  Group group_;
  int64_t top_k_;
  Order by_expert_;
  Order by_local_expert_;      // of the received rows; undefined if they are in order already
  std::vector<int64_t> rows_;  // by sender and receiver
  std::vector<int64_t> rows_by_expert_;
};

/// Multiplies a gradient by the weight of this rank's loss. With a weight of 0, it returns zeros,
/// because such a loss may be NaN.
at::Tensor weighted_by_loss(const at::Tensor& gradient);

}  // namespace deepshard::parallel
