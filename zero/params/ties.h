#pragma once

#include <deepshard/zero/params/flat_params.h>

// Each pipeline stage that uses a tied parameter has a copy of it, with its own optimizer state.
// The copies get the same summed gradient, and so stay equal.
namespace deepshard::zero {

/// Collective over all stages. Throws on all of them, with the name and then `complaint`, unless
/// the copies have the same bits. The check may be a deferred assert.
void require_equal_ties(const FlatParams& flat, std::string_view complaint);

/// Collective over the stages that share the parameter. Returns whether any has `used` it. Throws
/// Error if only some have frozen it.
bool is_used_on_any_stage(const FlatParams& flat, size_t param, bool used);

}  // namespace deepshard::zero
