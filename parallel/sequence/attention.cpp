#include <ATen/ATen.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/range.h>
#include <deepshard/parallel/sequence/attention.h>
#include <deepshard/torch_ext/graph_collectives.h>
#include <fmt/ranges.h>
#include <torch/autograd.h>

namespace deepshard::parallel {
namespace {

/// Says which heads each rank attends with. Ranks whose queries share a key head all get that head.
struct HeadRanges : torch::CustomClassHolder {
  HeadRanges(Group ranks, int64_t query_heads, int64_t heads) : group(std::move(ranks)) {
    const int64_t queries_per_head = query_heads / heads;
    for (int64_t rank = 0; rank < group.size(); ++rank) {
      by_rank.push_back({rank * query_heads / group.size() / queries_per_head,
                         ((rank + 1) * query_heads / group.size() - 1) / queries_per_head + 1});
    }
  }

  Range own() const { return by_rank[group.rank()]; }

  /// Returns the all-to-all's table, for `elements` in one rank's tokens of one head.
  std::vector<int64_t> sizes(int64_t elements, bool to_heads) const {
    std::vector<int64_t> table;
    for (const Range& sender : by_rank) {
      for (const Range& receiver : by_rank)
        table.push_back(elements * (to_heads ? receiver : sender).size());
    }
    return table;
  }

  /// Returns each rank's part of a flat buffer, with the shape of its heads in `by_tokens`.
  std::vector<at::Tensor> parts_of(const at::Tensor& buffer, const at::Tensor& by_tokens) const {
    std::vector<at::Tensor> parts;
    int64_t at = 0;
    for (const Range& heads : by_rank) {
      const std::array shape{by_tokens.size(0), by_tokens.size(1), heads.size(), by_tokens.size(3)};
      parts.push_back(buffer.narrow(0, at, c10::multiply_integers(shape)).view(shape));
      at += parts.back().numel();
    }
    return parts;
  }

  int64_t heads_sent() const {
    int64_t sum = 0;
    for (const Range& heads : by_rank) sum += heads.size();
    return sum;
  }

  Group group;
  std::vector<Range> by_rank;
};

at::Tensor split_by_heads(const at::Tensor& x, const HeadRanges& ranges) {
  const Group& group = ranges.group;
  const int64_t per_head = x.size(0) * x.size(1) * x.size(3);
  const at::Tensor sent = at::empty({per_head * ranges.heads_sent()}, x.options());
  for (size_t rank = 0; const at::Tensor& part : ranges.parts_of(sent, x)) {
    const Range heads = ranges.by_rank[rank++];
    part.copy_(x.slice(2, heads.begin, heads.end));
  }
  const at::Tensor received =
      at::empty({group.size(), x.size(0), x.size(1), ranges.own().size(), x.size(3)}, x.options());
  group.all_to_all(received, sent, ranges.sizes(per_head, true), {"attention: the heads"});
  return received.transpose(0, 1).flatten(1, 2);
}

/// A head that several ranks have had is the sum of theirs, as its gradient must be.
at::Tensor split_by_tokens(const at::Tensor& x, const HeadRanges& ranges) {
  const Group& group = ranges.group;
  const int64_t tokens = x.size(1) / group.size();
  const int64_t per_head = x.size(0) * tokens * x.size(3);
  const at::Tensor received = at::empty({per_head * ranges.heads_sent()}, x.options());
  group.all_to_all(received, x.unflatten(1, {group.size(), tokens}).transpose(0, 1).contiguous(),
                   ranges.sizes(per_head, false), {"attention: the tokens"});
  const int64_t all_heads = ranges.by_rank.back().end;
  at::Tensor result = at::empty({x.size(0), tokens, all_heads, x.size(3)}, x.options());
  const bool overlaps = ranges.heads_sent() > all_heads;
  if (overlaps) result.zero_();
  for (size_t rank = 0; const at::Tensor& part : ranges.parts_of(received, result)) {
    const Range heads = ranges.by_rank[rank++];
    const at::Tensor place = result.slice(2, heads.begin, heads.end);
    overlaps ? place.add_(part) : place.copy_(part);
  }
  return result;
}

/// Each direction of the exchange is the other's gradient.
struct HeadExchange : torch::autograd::Function<HeadExchange> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const c10::intrusive_ptr<HeadRanges>& ranges, bool to_heads) {
    context->saved_data["ranges"] = c10::IValue::make_capsule(ranges);
    context->saved_data["to_heads"] = to_heads;
    torch_ext::before_collective(torch_ext::kAllDataRanks);
    return to_heads ? split_by_heads(x, *ranges) : split_by_tokens(x, *ranges);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto ranges =
        c10::static_intrusive_pointer_cast<HeadRanges>(context->saved_data["ranges"].toCapsule());
    return {apply(gradients[0], ranges, !context->saved_data["to_heads"].toBool()), {}, {}};
  }
};

void require_attention_shapes(const at::Tensor& queries, const at::Tensor& keys,
                              const at::Tensor& values, const Group& group) {
  if (queries.dim() != 4 || keys.dim() != 4 || values.dim() != 4 || keys.size(2) == 0 ||
      keys.size(2) != values.size(2) || queries.size(2) % keys.size(2) != 0)
    fail(
        "ulysses_attention needs tensors of [rows, tokens, heads, size], whose key heads divide "
        "the query heads, but got [{}], [{}] and [{}]",
        fmt::join(queries.sizes(), ", "), fmt::join(keys.sizes(), ", "),
        fmt::join(values.sizes(), ", "));
  if (queries.size(2) < group.size())
    fail(
        "{} sequence-parallel ranks cannot divide {} attention heads; lower sequence_parallel_size",
        group.size(), queries.size(2));
}

}  // namespace

at::Tensor ulysses_attention(const at::Tensor& queries, const at::Tensor& keys,
                             const at::Tensor& values, const Group& group,
                             const AttentionFunction& attend) {
  require_attention_shapes(queries, keys, values, group);
  if (group.size() == 1) return attend(queries, keys, values);
  const auto of_queries = c10::make_intrusive<HeadRanges>(group, queries.size(2), queries.size(2));
  const auto of_keys = c10::make_intrusive<HeadRanges>(group, queries.size(2), keys.size(2));
  const at::Tensor own_queries = HeadExchange::apply(queries, of_queries, true);
  std::array shared{HeadExchange::apply(keys, of_keys, true),
                    HeadExchange::apply(values, of_keys, true)};
  // If the key heads serve unequal numbers of this rank's queries, each query gets a copy.
  const int64_t per_key = queries.size(2) / keys.size(2);
  const Range own = of_queries->own();
  if (of_keys->own().size() > 1 && (own.begin % per_key != 0 || own.end % per_key != 0)) {
    for (at::Tensor& heads : shared)
      heads = heads.unsqueeze(3)
                  .expand({-1, -1, -1, per_key, -1})
                  .flatten(2, 3)
                  .narrow(2, own.begin % per_key, own.size());
  }
  const at::Tensor result = attend(own_queries, shared[0], shared[1]);
  if (result.dim() != 4 || result.sizes().slice(0, 3) != own_queries.sizes().slice(0, 3))
    fail("ulysses_attention: the function got queries of [{}], but returned [{}]",
         fmt::join(own_queries.sizes(), ", "), fmt::join(result.sizes(), ", "));
  return HeadExchange::apply(result, of_queries, false);
}

}  // namespace deepshard::parallel
