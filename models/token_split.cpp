#include <deepshard/models/token_split.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/torch_ext/execution_context.h>

namespace deepshard::models {

TokenSplit TokenSplit::of(int64_t tokens, const Group& tensor_group) {
  const torch_ext::SequenceOptions& options = torch_ext::ExecutionContext::current().sequence;
  return {tokens, options.group ? *options.group : Group(),
          options.in_tensor_group ? tensor_group : Group()};
}

int64_t TokenSplit::padded() const {
  const int64_t ranks = int64_t{sequence.size()} * tensor.size();
  return (tokens + ranks - 1) / ranks * ranks;
}

at::Tensor TokenSplit::local(const at::Tensor& by_token, int64_t padding) const {
  if (!is_split()) return by_token;
  const int64_t length = padded() / sequence.size();
  const at::Tensor own =
      by_token.flatten().slice(0, sequence.rank() * length, (sequence.rank() + 1) * length);
  return at::constant_pad_nd(own, {0, length - own.numel()}, padding).unsqueeze(0);
}

at::Tensor TokenSplit::join(const at::Tensor& rows) const {
  if (!is_split()) return rows;
  return (sequence.size() > 1 ? parallel::gather(rows, sequence, 0) : rows).narrow(0, 0, tokens);
}

std::vector<at::Tensor> tiles_of(const at::Tensor& rows) {
  const int64_t count = torch_ext::ExecutionContext::current().sequence.tiles;
  if (count == 1) return {rows};
  std::vector<int64_t> sizes(count);
  for (int64_t i = 0; i < count; ++i) sizes[i] = (rows.size(0) + i) / count;
  return rows.split_with_sizes(sizes);
}

}  // namespace deepshard::models
