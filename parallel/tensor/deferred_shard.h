#pragma once

#include <deepshard/model_view/shard_spec.h>
#include <deepshard/zero/params/deferred_values.h>

namespace deepshard::parallel {

/// Returns whether the tensor is a matrix, or each of its shards is one range of its elements.
bool can_defer(const ShardSpec& spec);

/// Returns the values of `spec.cut(matrix, part, parts)`, which make only the rows of the matrix
/// that they need.
zero::DeferredValues deferred_shard(zero::DeferredValues matrix, const ShardSpec& spec,
                                    int64_t part, int64_t parts);

}  // namespace deepshard::parallel
