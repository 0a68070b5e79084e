#pragma once

#include <deepshard/torch_ext/backward_pass.h>

#include <functional>

namespace torch::autograd {
struct Node;
}

namespace deepshard::torch_ext {

/// Adds the gradients of one parameter to its slot, during one backward pass.
class GradientWriter {
 public:
  GradientWriter(GradientSink& sink, size_t param) : sink_(sink), param_(param) {}

  /// Returns the slot, with everything that was added so far.
  GradientSink::Slot open();
  void add(const at::Tensor& gradient);
  /// Adds a * b. A recurrent cell has a shallow product for each time step, and each would read and
  /// write the whole slot. So if `more_follow`, such products wait, and become one matmul.
  void add_matmul(const at::Tensor& a, const at::Tensor& b, bool more_follow);
  /// Adds the products that still wait.
  void flush();

 private:
  GradientSink& sink_;
  size_t param_;
  std::vector<at::Tensor> lefts_;  // transposed
  std::vector<at::Tensor> rights_;
  int64_t depth_ = 0;
};

/// Computes the gradient of one of a node's inputs, given that of the node's result.
using EdgeGradient =
    std::function<void(const at::Tensor& gradient, GradientWriter& to, bool more_follow)>;

/// The edge leads to `param`, or with `transposed` to its transpose. Returns an empty function if
/// its gradient cannot be computed in place.
EdgeGradient in_place_gradient(torch::autograd::Node& node, size_t edge, bool transposed,
                               const at::Tensor& param);

}  // namespace deepshard::torch_ext
