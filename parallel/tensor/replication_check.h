#pragma once

#include <deepshard/comm/group.h>

namespace deepshard::parallel {

/// Collective. Throws Error, naming `what`, unless all ranks pass the same values, up to rounding.
void require_equal_across_ranks(const at::Tensor& values, const Group& group,
                                const std::string& what);

}  // namespace deepshard::parallel
