#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/model_view.h>

namespace deepshard::engine {

/// Gives all ranks the same buffers, except those whose names match a pattern in `local`. A
/// floating-point buffer gets the ranks' mean, and any other gets rank 0's values. It is collective
/// if the model has buffers, and throws Error if their shapes differ between ranks.
void synchronize_buffers(const ModelView& model, const std::vector<std::string>& local,
                         const Group& data);

}  // namespace deepshard::engine
