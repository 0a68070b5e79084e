#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace deepshard {

namespace parallel {

/// Describes how a full tensor is divided among the ranks of a tensor-parallel group.
struct Split {
  int64_t dim = 0;
  /// The dimension consists of this many equal pieces, such as queries, keys and values. Each piece
  /// is divided separately.
  int64_t pieces = 1;
  /// Pads the end with zeros, rather than refusing a length that the group does not divide.
  bool pad = false;
  /// If it is not empty, it replaces `pieces` by pieces of these lengths, as grouped queries need.
  /// The number of ranks must divide each.
  std::vector<int64_t> sections{};
};

}  // namespace parallel

/// Converts between a full tensor and its tensor-parallel shards.
struct ShardSpec {
  parallel::Split split;
  std::vector<int64_t> sizes;  ///< of the full tensor

  /// Returns the full length of each piece.
  std::vector<int64_t> piece_lengths() const;
  /// Returns the shape of each of `parts` shards.
  std::vector<int64_t> shard_sizes(int64_t parts) const;
  /// Returns a copy of shard number `part` of `parts`.
  at::Tensor cut(const at::Tensor& full, int64_t part, int64_t parts) const;
  /// Returns the full tensor, without padding, from all its shards.
  at::Tensor join(std::span<const at::Tensor> parts) const;
};

}  // namespace deepshard
