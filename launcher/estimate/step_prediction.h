#pragma once

#include <deepshard/config_schemas/resolve.h>
#include <deepshard/engine/estimate/dry_run.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/models/architecture.h>

namespace deepshard::launcher {

/// A dry run's set-up takes time and memory for each rank.
inline constexpr int64_t kMostPredictedRanks = 16'384;

/// Predicts one rank's steady optimizer step, by training the model in a dry run.
engine::DryTotals predict_step(const Resolution& resolution, const models::Architecture& model,
                               const engine::Deployment& deployment,
                               const engine::Cluster& cluster);

/// Whether the config moves state or activations to the host or a disk. A dry run leaves that out,
/// so its time does not hold.
bool offloads(const Config& config);

}  // namespace deepshard::launcher
