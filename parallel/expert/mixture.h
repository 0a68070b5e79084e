#pragma once

#include <deepshard/comm/group.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

namespace deepshard::parallel {

struct MixtureOptions {
  int64_t top_k = 2;  ///< how many experts each token goes to
  /// Whether the chosen experts' probabilities are scaled to add up to 1.
  bool normalize = true;
  /// The weight of the balancing loss, which the engine adds to the loss of each optimizer step.
  double aux_loss_coef = 0.01;
};

/// The full weights of a mixture, in the layout of Transformers 5.
struct MixtureWeights {
  at::Tensor gate;          ///< [experts, width]
  at::Tensor gate_up_proj;  ///< [experts, 2 x inner, width], with the gate's rows first
  at::Tensor down_proj;     ///< [experts, width, inner]

  /// Draws each matrix as a torch::nn::Linear does.
  DEEPSHARD_API static MixtureWeights random(int64_t experts, int64_t width, int64_t inner);
};

/// A mixture of SwiGLU experts with top-k routing, as in Mixtral. It drops no token. Its parameters
/// are `gate.weight`, `experts.gate_up_proj` and `experts.down_proj`.
class DEEPSHARD_API MixtureOfExpertsImpl : public torch::nn::Module {
 public:
  /// Keeps this rank's share of the experts. In an engine's factory, pass `mesh.expert()`.
  explicit MixtureOfExpertsImpl(const MixtureWeights& full, const Group& expert_group = {},
                                const MixtureOptions& options = {});

  /// Collective over the expert group. `x` is [..., width], and may have no tokens. If `mask` is
  /// defined, it has an element for each token, and those with 0 do not count towards the load.
  /// If the ranks of a tensor-parallel group hold different tokens, `token_ranks` names them.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& mask = {},
                     const Group* token_ranks = nullptr) const;

 private:
  class Experts;

  at::Tensor gate_;
  std::shared_ptr<Experts> experts_;
};
TORCH_MODULE(MixtureOfExperts);

}  // namespace deepshard::parallel
