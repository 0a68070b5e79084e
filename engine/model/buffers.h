#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/model_view.h>

namespace deepshard::engine {

/// Collective if the model has buffers. Gives all ranks the same ones, except those whose names fit
/// a pattern of `local`: the ranks' mean if they are floating, and else rank 0's. It throws Error
/// if their shapes differ.
void synchronize_buffers(const ModelView& model, const std::vector<std::string>& local,
                         const Group& data);

}  // namespace deepshard::engine
