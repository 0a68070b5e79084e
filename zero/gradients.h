#pragma once

#include <deepshard/device/backward_pass.h>
#include <deepshard/device/streams.h>
#include <deepshard/zero/flat_weights.h>

#include <deque>
#include <optional>
#include <vector>

namespace deepshard::zero {

/// Collects the gradients of one update, summed over passes and ranks.
///
/// Stages 0 and 1 keep whole buckets, and reduce them in place during the last pass. Stage 2 keeps
/// only this rank's chunks: a bucket exists from its first gradient until it has been reduced, in
/// every pass. All ranks reduce the buckets in one order, whatever order they fill in.
class Gradients final : private device::GradientSink {
 public:
  Gradients(const FlatWeights& weights, const Config& config, Group group);

  /// Adds the gradient of `scale` x loss. An undefined loss adds nothing, but takes part in the
  /// collectives. None is still running when this returns.
  void add(const at::Tensor& loss, double scale, bool retain_graph, bool last_pass);

  struct Squares {
    double replicated = 0;
    double split = 0;
  };
  /// Reduces whatever has not been. Returns this rank's share of the sums of squares.
  Squares finish();

  /// After `finish`, gives the replicated weights the gradients of the group's rank 0.
  void align_replicas(const Group& tensor_group) const;

  /// Covers the bucket's `owned` range, after `finish`.
  at::Tensor owned(size_t bucket) const;
  /// Whether a pass on this rank has reached the weight.
  bool used(size_t weight) const { return used_[weight]; }

  void clear();

  int64_t held_bytes() const;
  /// The most that was held at once, buckets in flight included.
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Store {
    at::Tensor whole;
    at::Tensor chunk;
    size_t missing = 0;  ///< weights yet to complete in this pass
    bool reduced = false;
    double squares = 0;
  };
  struct Flight {
    size_t bucket;
    Work reduction;
    std::optional<Work> gathering;
  };

  bool accepts_in_place(size_t weight) const override;
  Slot open(size_t weight) override;
  void complete(size_t weight) override;

  const at::Tensor& whole(size_t bucket);
  void choose_order(const device::BackwardPass& pass);
  void reopen(size_t bucket);
  void launch(size_t bucket);
  void land_until(size_t in_flight);
  void require_no_stray_gradient() const;

  const FlatWeights& flat_;
  Group group_;
  bool transient_;  // whole buckets come and go
  bool overlap_;
  bool in_place_;
  std::optional<at::ScalarType> wire_;
  device::Relay relay_;  // autograd runs each node on the stream of its forward

  std::vector<Store> stores_;
  std::vector<bool> written_;  // by weight: its part of `whole` holds values
  std::vector<bool> used_;
  std::vector<size_t> order_;
  bool order_chosen_ = false;
  bool reducing_ = false;
  size_t launched_ = 0;
  std::deque<Flight> flights_;
  int64_t peak_bytes_ = 0;
};

}  // namespace deepshard::zero
