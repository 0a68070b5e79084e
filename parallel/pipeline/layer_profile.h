#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/parallel/pipeline/layer_list.h>

namespace deepshard::pipeline {

/// Collective. Returns how many layers each stage takes, as the config asks. If that needs
/// measurements, one rank and its tensor-parallel group profile a copy of each layer, one at a
/// time, and decide for all ranks.
std::vector<int64_t> choose_balance(const LayerList& layer_list, const Config& config,
                                    const Mesh& mesh);

}  // namespace deepshard::pipeline
