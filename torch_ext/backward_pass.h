#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>

namespace deepshard::torch_ext {

/// Receives the gradients of a list of weights, by index.
class GradientSink {
 public:
  struct Slot {
    at::Tensor tensor;  ///< shaped like the weight
    bool blank;         ///< holds nothing yet, not even zeros
  };

  virtual ~GradientSink() = default;
  /// Leaves that another sink owns get no gradient.
  virtual bool belongs_elsewhere(const at::Tensor& leaf) const = 0;
  virtual bool accepts_in_place(size_t weight) const = 0;
  /// The caller adds a gradient to the slot, or fills it if it is blank.
  virtual Slot open(size_t weight) = 0;
  /// Called once per pass for every weight, reached or not.
  virtual void complete(size_t weight) = 0;

  /// The number of data-parallel ranks.
  virtual int ranks() const = 0;

  /// How many of the graph's collectives among those have yet to run. Called at the start of a
  /// pass, and after each of them.
  virtual void expect_collectives(size_t count) = 0;
};

/// While one lives, and unless `may_be_another`, this thread runs its backward passes itself.
class BackwardThreadGuard {
 public:
  explicit BackwardThreadGuard(bool may_be_another);
  ~BackwardThreadGuard();
  BackwardThreadGuard(const BackwardThreadGuard&) = delete;
  BackwardThreadGuard& operator=(const BackwardThreadGuard&) = delete;

 private:
  bool threaded_before_;
};

/// How many hooks `register_hook` has added to the tensor, removed ones included.
size_t hook_count(const at::Tensor& tensor);

/// One backward pass that delivers weight gradients to a sink rather than to `.grad`.
///
/// Gradients in place: where a matrix product or an embedding reads a weight, the pass cuts that
/// edge of the graph and computes the gradient straight into the slot, with no temporary. Weights
/// and nodes with hooks keep their edges. The graph is restored when the pass is destroyed, so
/// `autograd::grad` and double backward only ever see LibTorch's own.
class BackwardPass {
 public:
  /// Walks the graph. An undefined loss reaches nothing.
  BackwardPass(const at::Tensor& loss, std::span<const at::Tensor> weights, GradientSink& sink);
  ~BackwardPass();
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;

  /// Weights with a higher value complete earlier. Empty if the loss does not reach the weight.
  std::optional<uint64_t> priority(size_t weight) const;

  struct Factors {
    double loss = 1;       ///< where backward starts
    double delivered = 1;  ///< hooks and other leaves do not see it; with 0, the sink gets nothing
  };
  void run(Factors factors, bool retain_graph);

 private:
  class Graph;
  std::unique_ptr<Graph> graph_;
};

}  // namespace deepshard::torch_ext
