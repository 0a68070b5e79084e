#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace deepshard::torch_ext {

/// Receives the gradients of a list of parameters, by index.
class GradientSink {
 public:
  struct Slot {
    at::Tensor tensor;  ///< shaped like the parameter
    bool blank;         ///< holds nothing yet, not even zeros
  };

  virtual ~GradientSink() = default;
  /// Whether another sink owns this leaf. If so, the pass gives it no gradient.
  virtual bool belongs_elsewhere(const at::Tensor& leaf) const = 0;
  /// Whether the graph itself applies `Factors::delivered` to this parameter's gradient. It must,
  /// if that gradient comes from the losses of several ranks.
  virtual bool is_weighted(size_t /*param*/) const { return false; }
  /// Whether this parameter's gradient may be computed straight into its slot.
  virtual bool accepts_in_place(size_t param) const = 0;
  /// Returns the parameter's slot. The caller adds a gradient to it, or fills it if it is blank.
  virtual Slot open(size_t param) = 0;
  /// Each pass calls this once for every parameter, whether or not the loss reaches it.
  virtual void complete(size_t param) = 0;

  /// Returns the number of data-parallel ranks.
  virtual int ranks() const = 0;

  /// Tells the sink how many of the graph's collectives among the data-parallel ranks have yet to
  /// run. It is called at the start of a pass, and after each of them.
  virtual void expect_collectives(size_t count) = 0;
};

/// Keeps this thread's backward passes off autograd's device threads while it lives. With
/// `allow_other_threads`, it changes nothing.
class BackwardThreadGuard {
 public:
  explicit BackwardThreadGuard(bool allow_other_threads);
  ~BackwardThreadGuard();
  BackwardThreadGuard(const BackwardThreadGuard&) = delete;
  BackwardThreadGuard& operator=(const BackwardThreadGuard&) = delete;

 private:
  bool threaded_before_;
};

/// Returns how many hooks `register_hook` has added to the tensor, removed ones included.
size_t hook_count(const at::Tensor& tensor);

/// A node may run a backward pass of its own, as reentrant checkpointing does, and the graph does
/// not show which parameters that reaches. This remembers it from one pass to the next.
struct NestedGradients {
  bool are_known = false;
  std::vector<int64_t> counts{};  ///< by parameter: how many gradients nested passes delivered
};

/// One backward pass that delivers the parameters' gradients to a sink rather than to `.grad`.
///
/// Gradients in place: where a matmul or an embedding reads a parameter, the pass cuts that edge of
/// the graph and computes the gradient straight into the slot, with no temporary. Parameters and
/// nodes with hooks keep their edges. The graph is restored when the pass is destroyed, so
/// `autograd::grad` and double backward only ever see LibTorch's own.
class BackwardPass {
 public:
  /// Walks the graph. An undefined loss reaches nothing. With `nested`, a parameter also waits for
  /// the gradients that nested passes are expected to deliver.
  BackwardPass(const at::Tensor& loss, std::span<const at::Tensor> params, GradientSink& sink,
               NestedGradients* nested = nullptr);
  ~BackwardPass();
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;

  /// Returns a value that is higher for parameters whose gradients complete earlier, or nothing if
  /// the loss does not reach the parameter.
  std::optional<uint64_t> priority(size_t param) const;

  struct Factors {
    /// Backward starts from this gradient of the loss.
    double loss = 1;
    /// This scales only what the sink gets, not hooks or other leaves. With 0, it gets nothing.
    double delivered = 1;
  };
  void run(Factors factors, bool retain_graph);

 private:
  class Graph;
  std::unique_ptr<Graph> graph_;
};

}  // namespace deepshard::torch_ext
