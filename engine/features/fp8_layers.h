#pragma once

#include <deepshard/engine/features/loss_scaling.h>
#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/precision/fp8/report.h>
#include <deepshard/precision/fp8/scales.h>
#include <deepshard/zero/params/flat_params.h>

#include <map>

namespace deepshard::engine {

/// Applies FP8 to a model. It tracks which parameters FP8 covers, and their scales from one step to
/// the next. Every 2-D parameter has a slot from the start, so ranks may use different ones.
class Fp8Layers final : public Feature {
 public:
  Fp8Layers(const Environment& environment, const zero::FlatParams& params,
            const LossScaling& loss_scaling);

  /// Returns the scales by parameter name, for the parameters that have a history.
  std::map<std::string, Fp8Scales> report() const;

  /// A forward pass that does not train leaves the history unchanged.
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
  double loss_factor_;          // multiplies the gradients of the coming passes
  bool has_reported_ = false;
  std::shared_ptr<const fp8::Scales> scales_;
  std::shared_ptr<std::vector<char>> used_;  // by layer
};

}  // namespace deepshard::engine
