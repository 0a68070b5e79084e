#pragma once

#include <deepshard/parallel/expert/mixture.h>

namespace deepshard::parallel {

/// The settings of one layer's routing, and the state through which the engine measures the layer's
/// load and applies the balancing loss.
///
/// A *load* is a tensor of doubles: the number of tokens that chose each expert, then the sum of
/// each expert's probabilities, and then the number of tokens.
struct Router {
  /// Throws Error if the options do not fit that many experts.
  Router(int64_t count, const MixtureOptions& its_options);

  /// Throws Error unless the ranks divide the experts.
  void divide_among(const Group& ranks);
  void add_load(const at::Tensor& more) { load = load.defined() ? load.add(more) : more; }

  int64_t experts;
  MixtureOptions options;
  Group group;
  int token_ranks = 1;  ///< how many ranks of a tensor group hold different tokens

  /// Whether a call has left no trace in the graph, as when this layer and all before it are
  /// frozen.
  bool ran_outside_graph = false;

  // The engine sets these.
  enum class Measure { nothing, in_forward, in_backward };
  Measure measure = Measure::nothing;
  at::Tensor load;  ///< what has been measured; undefined if nothing has
  /// If it is defined, backward adds it to the gradient of each token's probabilities.
  at::Tensor balancing_gradient;
};

/// Each token's experts, and their weights, as [tokens, top_k].
struct Routing {
  at::Tensor experts;
  at::Tensor weights;
};

/// Chooses the experts from `logits`, which is [tokens, experts]. `mask` may be undefined.
Routing route(const std::shared_ptr<Router>& router, const at::Tensor& logits,
              const at::Tensor& mask, int token_ranks);

/// Adds to each router's `load` that of its calls which lead to `loss`.
void add_loads_in_graph(const at::Tensor& loss);

}  // namespace deepshard::parallel
