#pragma once

#include <deepshard/launcher/estimate/suggestion.h>

namespace deepshard::launcher {

/// The part of an estimate that comes from dry runs.
class StepReport {
 public:
  /// Without a `gpu`, the report has no times.
  StepReport(const Config& config, const engine::Deployment& deployment,
             std::optional<engine::Gpu> gpu)
      : config_(config), deployment_(deployment), gpu_(gpu) {}

  void set_step(const engine::DryTotals& step) { step_ = step; }
  /// An empty `suggestion` says that no config fits.
  void set_suggestion(std::optional<Suggestion> suggestion);

  nlohmann::ordered_json as_json() const;
  /// These return whole lines.
  std::string describe_step() const;
  std::string describe_suggestion() const;

 private:
  bool has_time() const { return gpu_ && !offloads(config_); }
  double tokens_per_second(const engine::DryTotals& step) const;

  const Config& config_;
  engine::Deployment deployment_;
  std::optional<engine::Gpu> gpu_;
  std::optional<engine::DryTotals> step_;
  bool has_searched_ = false;
  std::optional<Suggestion> suggestion_;
};

}  // namespace deepshard::launcher
