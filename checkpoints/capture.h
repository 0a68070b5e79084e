#pragma once

#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/checkpoints/snapshot.h>

namespace deepshard::checkpoints {

/// Collective. Puts this rank's share of the training state into the snapshot, and describes the
/// full state in the manifest.
void capture(const TrainingState& state, const StateDict& features, const ClientState& client,
             Snapshot& snapshot, Manifest& manifest);

}  // namespace deepshard::checkpoints
