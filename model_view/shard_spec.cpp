#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <deepshard/model_view/shard_spec.h>

namespace deepshard {

std::vector<int64_t> ShardSpec::piece_lengths() const {
  if (!split.sections.empty()) return split.sections;
  std::vector<int64_t> equal(split.pieces, sizes[split.dim] / split.pieces);
  return equal;
}

std::vector<int64_t> ShardSpec::shard_sizes(int64_t parts) const {
  std::vector<int64_t> result = sizes;
  result[split.dim] = 0;
  for (const int64_t length : piece_lengths()) result[split.dim] += (length + parts - 1) / parts;
  return result;
}

at::Tensor ShardSpec::cut(const at::Tensor& full, int64_t part, int64_t parts) const {
  const int64_t dim = split.dim;
  const at::Tensor result = at::zeros(shard_sizes(parts), full.options());
  int64_t start = 0;
  for (const at::Tensor& piece : full.detach().split_with_sizes(piece_lengths(), dim)) {
    const int64_t length = (piece.size(dim) + parts - 1) / parts;
    const at::Tensor shard = piece.slice(dim, part * length, (part + 1) * length);
    result.narrow(dim, start, shard.size(dim)).copy_(shard);
    start += length;
  }
  return result.variable_data();
}

at::Tensor ShardSpec::join(std::span<const at::Tensor> parts) const {
  std::vector<at::Tensor> slices;
  int64_t start = 0;
  for (int64_t left : piece_lengths()) {
    const int64_t length = (left + std::ssize(parts) - 1) / std::ssize(parts);
    for (const at::Tensor& part : parts) {
      slices.push_back(part.narrow(split.dim, start, std::min(length, left)));
      left -= slices.back().size(split.dim);
    }
    start += length;
  }
  return at::cat(slices, split.dim);
}

}  // namespace deepshard
