#pragma once

#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/precision/fp8/report.h>
#include <deepshard/precision/fp8/scales.h>
#include <deepshard/zero/params/flat_params.h>

#include <map>

namespace deepshard::engine {

/// FP8 for a model: which weights it applies to, and their scales from one update to the next.
/// Every matrix among the weights has a place from the start, so ranks may use different ones.
class Fp8Layers {
 public:
  Fp8Layers(const Fp8Config& config, const zero::FlatParams& params);

  /// For a pass. Unless it `trains`, it leaves no trace in the history.
  std::shared_ptr<precision::LinearOverride> substitute(bool trains) const;

  /// Collective, at an update.
  void advance();
  /// What the gradients of the passes to come are multiplied by.
  void set_loss_factor(double factor);

  /// Collective. What the layers so far have and have not done in FP8.
  std::vector<std::string> notes() const;

  /// By weight, for those that have a history.
  std::map<std::string, Fp8Scales> report() const;
  /// `history_of` gives a weight's, of any length, or nothing.
  void restore(const std::function<at::Tensor(const std::string&)>& history_of);

 private:
  class Pass;

  const Fp8Config& config_;
  const zero::FlatParams& flat_;
  std::vector<size_t> params_;  // by layer
  double loss_factor_ = 1;
  std::shared_ptr<const fp8::Scales> scales_;
  std::shared_ptr<std::vector<char>> met_;  // by layer
};

}  // namespace deepshard::engine
