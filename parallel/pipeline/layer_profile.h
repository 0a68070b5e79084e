#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/parallel/pipeline/layer_list.h>

namespace deepshard::pipeline {

/// Collective. How many layers each stage takes, as the config asks. Where that needs measuring,
/// one rank and its tensor group try out a copy of each layer, one at a time, and decide for all.
std::vector<int64_t> choose_balance(const LayerList& layer_list, const Config& config,
                                    const Mesh& mesh);

}  // namespace deepshard::pipeline
