#pragma once

#include <deepshard/zero/params/flat_params.h>

// Each pipeline stage that uses a tied weight has a copy of it, with its own optimizer state. The
// copies get the same summed gradient, and so stay equal.
namespace deepshard::zero {

/// Collective over all stages. Throws on all, with the name and then `complaint`, unless the copies
/// have the same bits. It may leave that to device::DeferredAsserts.
void require_equal_ties(const FlatParams& flat, std::string_view complaint);

/// Collective over its holders. Whether any has `used` the weight. Throws Error if only some have
/// frozen it.
bool is_used_on_any_stage(const FlatParams& flat, size_t param, bool used);

}  // namespace deepshard::zero
