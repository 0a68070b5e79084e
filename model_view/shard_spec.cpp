#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <deepshard/model_view/shard_spec.h>

namespace deepshard {

std::vector<int64_t> ShardSpec::shard_sizes(int64_t parts) const {
  std::vector<int64_t> result = sizes;
  result[split.dim] = (sizes[split.dim] / split.pieces + parts - 1) / parts * split.pieces;
  return result;
}

at::Tensor ShardSpec::cut(const at::Tensor& full, int64_t part, int64_t parts) const {
  const int64_t dim = split.dim;
  const at::Tensor result = at::zeros(shard_sizes(parts), full.options());
  const int64_t length = result.size(dim) / split.pieces;
  const at::Tensor shard = full.detach()
                               .unflatten(dim, {split.pieces, sizes[dim] / split.pieces})
                               .slice(dim + 1, part * length, (part + 1) * length);
  result.unflatten(dim, {split.pieces, length})
      .narrow(dim + 1, 0, shard.size(dim + 1))
      .copy_(shard);
  return result.variable_data();
}

at::Tensor ShardSpec::join(std::span<const at::Tensor> parts) const {
  const int64_t dim = split.dim;
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& part : parts)
    pieces.push_back(part.unflatten(dim, {split.pieces, part.size(dim) / split.pieces}));
  return at::cat(pieces, dim + 1)
      .narrow(dim + 1, 0, sizes[dim] / split.pieces)
      .flatten(dim, dim + 1);
}

}  // namespace deepshard
