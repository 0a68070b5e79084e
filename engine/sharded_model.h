#pragma once

#include <deepshard/engine/features/fp8_layers.h>
#include <deepshard/engine/setup.h>
#include <deepshard/parallel/pipeline/stage.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/grads/grad_guard.h>
#include <deepshard/zero/optim/client_optimizer.h>
#include <deepshard/zero/optim/fused_optimizer.h>
#include <deepshard/zero/params/change_tracker.h>
#include <deepshard/zero/params/frozen_params.h>

namespace deepshard::engine {

/// A model and its training state, laid out as the config says.
class ShardedModel {
 public:
  /// Collective. Builds the model.
  ShardedModel(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
               const Options& options, const Log& log);

  /// Collective if a dormant weight has been unfrozen, or is among `also`.
  void unfreeze(const std::vector<bool>& also = {});
  /// Collective. Updates the weights that any rank has `used`, and gives all ranks the results.
  void update(const std::vector<bool>& used, double gradient_scale,
              const config::Hyperparams& rates);

  /// Likewise, if `optimizer` obeys gates.
  void update_if(const at::Tensor& decision, const std::vector<bool>& used,
                 const config::Hyperparams& rates);
  /// Collective. Gives all ranks the shards of the weights that have `changed`.
  void spread(const std::vector<bool>& changed) const;

  /// Null unless the tensor of that name is in a layer that other stages have too.
  const Group* tied_group_of(const std::string& name) const;

  /// Of all weights, if `tensors` is empty.
  std::vector<size_t> buckets_of(const std::vector<at::Tensor>& tensors) const;

  std::shared_ptr<torch::nn::Module> model;
  std::unique_ptr<pipeline::Stage> stage;     ///< null unless that is a Pipeline
  std::vector<zero::ParamSettings> settings;  ///< by weight
  at::Device device = at::kCPU;
  precision::BatchNormFunction batch_norm;  ///< empty without `deepshard.sync_batch_norm`
  std::unique_ptr<zero::OffloadAllocators> allocators;
  std::unique_ptr<zero::FlatParams> params;
  std::unique_ptr<zero::ParamGatherer> gatherer;
  std::unique_ptr<zero::ParamChangeTracker> edits;
  std::unique_ptr<zero::FrozenParams> frozen;
  std::unique_ptr<zero::GradReducer> gradients;
  std::unique_ptr<zero::GradGuard> grad_guard;
  std::unique_ptr<Fp8Layers> fp8;  ///< null unless that is on
  // One of these two is null.
  std::unique_ptr<zero::FusedOptimizer> optimizer;
  std::unique_ptr<zero::ClientOptimizer> client_optimizer;
  /// Whether all stages' optimizers did at the start.
  bool supports_device_skip = false;

 private:
  zero::ParamList build(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
                        std::optional<zero::ShardedInit>& sharded_init);
  void check_full_model(const zero::ParamList& param_list, const Config& config,
                        const Mesh& mesh) const;
  void set_leaf_modules(const Config& config, const Log& log) const;
  void report(const Config& config, bool verbose, const Log& log) const;
};

}  // namespace deepshard::engine
