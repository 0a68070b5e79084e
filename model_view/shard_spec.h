#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace deepshard {

namespace parallel {

/// How a whole tensor is divided among the ranks of a tensor group.
struct Split {
  int64_t dim = 0;
  /// It consists of so many equal pieces, such as queries, keys and values. Each is divided.
  int64_t pieces = 1;
  /// Add zeros at the end, rather than refuse a length that the group does not divide.
  bool pad = false;
};

}  // namespace parallel

struct ShardSpec {
  parallel::Split split;
  std::vector<int64_t> sizes;  ///< of the whole

  std::vector<int64_t> part_sizes(int64_t parts) const;
  /// A copy.
  at::Tensor cut(const at::Tensor& full, int64_t part, int64_t parts) const;
  at::Tensor join(std::span<const at::Tensor> parts) const;
};

}  // namespace deepshard
