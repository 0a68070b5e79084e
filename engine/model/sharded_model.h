#pragma once

#include <deepshard/engine/model/model_builder.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/grads/grad_guard.h>
#include <deepshard/zero/grads/grad_reducer.h>
#include <deepshard/zero/params/change_tracker.h>
#include <deepshard/zero/params/frozen_params.h>

namespace deepshard::engine {

/// A model's parameters and gradients, laid out as the config says.
class ShardedModel {
 public:
  /// Collective. Builds the model.
  ShardedModel(const Engine::ViewFactory& factory, const Environment& environment, bool verbose);

  const BuiltModel& built() const { return built_; }
  const ModelView& view() const { return *built_.view; }
  const zero::FlatParams& params() const { return *built_.params; }
  at::Device device() const { return params().device(); }
  /// The function is empty without `deepshard.sync_batch_norm`.
  const precision::BatchNormFunction& batch_norm() const { return batch_norm_; }
  zero::ParamGatherer& gatherer() { return gatherer_; }
  zero::GradReducer& gradients() { return *gradients_; }
  zero::GradGuard& grad_guard() { return grad_guard_; }
  zero::ParamChangeTracker& changes() { return changes_; }

  /// Returns whether all data-parallel ranks must run each pass together.
  bool passes_are_collective() const {
    const Mesh& mesh = environment_.mesh;
    return gatherer_.is_collective() || batch_norm_ || mesh.expert().size() > 1 ||
           mesh.sequence().size() > 1;
  }

  /// Unfreezes the frozen parameters that now need a gradient or are flagged in `also`, and returns
  /// their buckets. It is collective if there are any.
  std::vector<size_t> unfreeze(const std::vector<bool>& also);
  /// Collective. Before an update, this accepts the application's edits of the parameters, checks
  /// the frozen ones, and gives all ranks the same buffers.
  void synchronize(bool edited, const std::vector<bool>& used, device::DeferredAsserts& asserts);
  /// Collective. Gives all ranks the shards of the parameters that have `changed`. With
  /// `may_overlap`, that may go on during the next forward pass.
  void all_gather_params(const std::vector<bool>& changed, bool may_overlap);
  /// Collective. After a load, this all-gathers all parameters, without counting their new values
  /// as edits.
  void accept_loaded();

  /// Returns the buckets of the given parameters, or all buckets if `tensors` is empty.
  std::vector<size_t> buckets_of(const std::vector<at::Tensor>& tensors) const;

 private:
  void set_leaf_modules();

  const Environment& environment_;
  BuiltModel built_;
  precision::BatchNormFunction batch_norm_;
  zero::ParamGatherer gatherer_;
  zero::ParamChangeTracker changes_;
  zero::FrozenParams frozen_;
  std::unique_ptr<zero::GradReducer> gradients_;
  zero::GradGuard grad_guard_;
};

}  // namespace deepshard::engine
