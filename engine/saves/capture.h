#pragma once

#include <deepshard/engine/saves/catalog.h>
#include <deepshard/engine/saves/options.h>
#include <deepshard/engine/saves/snapshot.h>

namespace deepshard::saves {

/// Collective. Puts this rank's share of the training state into the snapshot, and describes the
/// whole in the manifest.
void capture(engine::ShardedModel& shards, const Config& config, const ClientState& program,
             Snapshot& snapshot, Manifest& manifest);

}  // namespace deepshard::saves
