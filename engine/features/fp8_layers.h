#pragma once

#include <deepshard/engine/features/loss_scaling.h>
#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/precision/fp8/report.h>
#include <deepshard/precision/fp8/scales.h>
#include <deepshard/zero/params/flat_params.h>

#include <map>

namespace deepshard::engine {

/// FP8 for a model: which weights it applies to, and their scales from one update to the next.
/// Every matrix among the weights has a place from the start, so ranks may use different ones.
class Fp8Layers final : public Feature {
 public:
  Fp8Layers(const Environment& environment, const zero::FlatParams& params,
            const LossScaling& loss_scaling);

  /// By parameter, for those that have a history.
  std::map<std::string, Fp8Scales> report() const;

  /// A pass that does not train leaves no trace in the history.
  void before_forward(ForwardOptions& options) override;
  void after_update(const Step& step) override;
  void save_state(checkpoints::StateDict& state) const override;
  void load_state(const checkpoints::LoadedState& state) override;

 private:
  class Pass;

  void advance_history();
  std::vector<std::string> notes() const;
  void restore(const std::function<at::Tensor(const std::string&)>& history_of);

  const Environment& environment_;
  const LossScaling& loss_scaling_;
  const Fp8Config& config_;
  const zero::FlatParams& flat_;
  std::vector<size_t> params_;  // by layer
  double loss_factor_;          // what the gradients of the passes to come are multiplied by
  bool has_reported_ = false;
  std::shared_ptr<const fp8::Scales> scales_;
  std::shared_ptr<std::vector<char>> met_;  // by layer
};

}  // namespace deepshard::engine
