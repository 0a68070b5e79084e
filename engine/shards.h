#pragma once

#include <deepshard/device/mixed_types.h>
#include <deepshard/engine/fp8_layers.h>
#include <deepshard/engine/setup.h>
#include <deepshard/parallel/pipeline/stage.h>
#include <deepshard/zero/edits.h>
#include <deepshard/zero/frozen_weights.h>
#include <deepshard/zero/gatherer.h>
#include <deepshard/zero/grad_guard.h>
#include <deepshard/zero/optimizer.h>
#include <deepshard/zero/own_optimizer.h>

namespace deepshard::engine {

/// A model and its training state, laid out as the config says.
class Shards {
 public:
  /// Collective. Builds the model.
  Shards(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
         const Options& options, const Log& log);

  /// Collective if a dormant weight has been unfrozen, or is among `also`.
  void wake(const std::vector<bool>& also = {});
  /// Collective. Updates the weights that any rank has `used`, and gives all ranks the results.
  void update(const std::vector<bool>& used, double gradient_scale, const config::Rates& rates);

  /// Likewise, if `optimizer` obeys gates.
  void update_if(const at::Tensor& gate, const std::vector<bool>& used, const config::Rates& rates);
  /// Collective. Gives all ranks the shards of the weights that have `changed`.
  void spread(const std::vector<bool>& changed) const;

  /// Null unless the tensor of that name is in a layer that other stages have too.
  const Group* holders_of(const std::string& name) const;

  /// Of all weights, if `tensors` is empty.
  std::vector<size_t> buckets_of(const std::vector<at::Tensor>& tensors) const;

  std::shared_ptr<torch::nn::Module> model;
  std::unique_ptr<pipeline::Stage> stage;      ///< null unless that is a Pipeline
  std::vector<zero::WeightSettings> settings;  ///< by weight
  at::Device device = at::kCPU;
  device::BatchNormFunction batch_norm;  ///< empty without `deepshard.sync_batch_norm`
  std::unique_ptr<zero::Homes> homes;
  std::unique_ptr<zero::FlatWeights> weights;
  std::unique_ptr<zero::Gatherer> gatherer;
  std::unique_ptr<zero::Edits> edits;
  std::unique_ptr<zero::FrozenWeights> frozen;
  std::unique_ptr<zero::Gradients> gradients;
  std::unique_ptr<zero::GradGuard> grad_guard;
  std::unique_ptr<Fp8Layers> fp8;  ///< null unless that is on
  // One of these two is null.
  std::unique_ptr<zero::Optimizer> optimizer;
  std::unique_ptr<zero::OwnOptimizer> own_optimizer;
  /// Whether all stages' optimizers did at the start.
  bool obey_gates = false;

 private:
  zero::Inventory build(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
                        std::optional<zero::Builder>& builder);
  void check_whole_model(const zero::Inventory& inventory, const Config& config,
                         const Mesh& mesh) const;
  void set_leaf_modules(const Config& config, const Log& log) const;
  void report(const Config& config, bool verbose, const Log& log) const;
};

}  // namespace deepshard::engine
