#pragma once

#include <deepshard/engine/environment.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/parallel/pipeline/stage.h>
#include <deepshard/zero/optim/parameter_groups.h>
#include <deepshard/zero/params/flat_params.h>

namespace deepshard::engine {

/// A model whose parameters have been moved into flat buckets.
struct BuiltModel {
  /// Returns the group of pipeline stages that share the named tensor's layer, or null if no other
  /// stage has that layer.
  const Group* tied_group_of(const std::string& name) const;

  std::shared_ptr<const ModelView> view;
  std::unique_ptr<pipeline::Stage> stage;     ///< null unless the model is a Pipeline
  std::vector<zero::ParamSettings> settings;  ///< by parameter
  std::set<std::string> narrowed;             ///< the parameters that were cast to 16 bits
  std::unique_ptr<zero::OffloadAllocators> allocators;
  std::unique_ptr<zero::FlatParams> params;
};

/// Collective. Runs the factory, at stage 3 as under DeepSpeed's `zero.Init`, and checks the model.
BuiltModel build_model(const Engine::ViewFactory& factory, const Environment& environment);

/// Collective. Logs the layout, and the settings that have no effect on this model.
void report_model(const BuiltModel& model, const Environment& environment, bool verbose);

}  // namespace deepshard::engine
