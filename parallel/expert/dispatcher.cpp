#include <ATen/ATen.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/parallel/expert/dispatcher.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/graph_collectives.h>
#include <torch/autograd.h>

namespace deepshard::parallel {
namespace {

/// Puts `copies` of each row into another order. Unlike `index_select`, its backward pass adds in a
/// fixed order, on a GPU too.
struct ReorderRows : torch::autograd::Function<ReorderRows> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& sources, const at::Tensor& places, int64_t copies) {
    context->save_for_backward({places});
    context->saved_data["copies"] = copies;
    return rows.index_select(0, copies == 1 ? sources : sources.floor_divide(copies));
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const int64_t copies = context->saved_data["copies"].toInt();
    const at::Tensor rows = gradients[0].index_select(0, context->get_saved_variables()[0]);
    return {
        copies == 1 ? rows : rows.unflatten(0, {rows.size(0) / copies, copies}).sum(1), {}, {}, {}};
  }
};

/// Says how many rows go from each rank to the experts of each rank.
struct RowTable : torch::CustomClassHolder {
  RowTable(Group ranks, std::vector<int64_t> counts)
      : group(std::move(ranks)), rows(std::move(counts)) {}

  at::Tensor exchange(const at::Tensor& sent, bool to_experts) const {
    torch_ext::before_collective(torch_ext::kAllDataRanks);
    const int ranks = group.size();
    std::vector<int64_t> sizes;
    int64_t arriving = 0;
    for (int from = 0; from < ranks; ++from) {
      for (int to = 0; to < ranks; ++to) {
        const int64_t count = to_experts ? rows[from * ranks + to] : rows[to * ranks + from];
        sizes.push_back(count * sent.size(1));
        if (to == group.rank()) arriving += count;
      }
    }
    at::Tensor received = at::empty({arriving, sent.size(1)}, sent.options());
    group.all_to_all(received, sent.contiguous(), sizes,
                     {to_experts ? "rows for the experts" : "rows from the experts"});
    return received;
  }

  Group group;
  std::vector<int64_t> rows;
};

/// A gradient has its loss's weight while it is with the experts, where all ranks' gradients add
/// up.
struct RowExchange : torch::autograd::Function<RowExchange> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const c10::intrusive_ptr<RowTable>& table, bool to_experts) {
    context->saved_data["table"] = c10::IValue::make_capsule(table);
    context->saved_data["to_experts"] = to_experts;
    return table->exchange(rows, to_experts);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["table"].toCapsule();
    const auto& table = dynamic_cast<const RowTable&>(*capsule);
    if (!context->saved_data["to_experts"].toBool())
      return {table.exchange(weighted_by_loss(gradients[0]), true), {}, {}};
    const at::Tensor returned = table.exchange(gradients[0], false);
    const double weight = torch_ext::ExecutionContext::current().loss_weight;
    return {weight == 0 || weight == 1 ? returned : returned.div_(weight), {}, {}};
  }
};

at::Tensor exchange_rows(const at::Tensor& rows, const std::vector<int64_t>& table,
                         const Group& group, bool to_experts) {
  if (group.size() == 1) return rows;
  at::Tensor result =
      RowExchange::apply(rows, c10::make_intrusive<RowTable>(group, table), to_experts);
  torch_ext::mark_collective(result, torch_ext::kAllDataRanks);
  return result;
}

}  // namespace

at::Tensor weighted_by_loss(const at::Tensor& gradient) {
  const double weight = torch_ext::ExecutionContext::current().loss_weight;
  return weight == 1 ? gradient : weight == 0 ? at::zeros_like(gradient) : gradient.mul(weight);
}

Dispatcher::Order::Order(const at::Tensor& keys)
    : sources(keys.argsort(/*stable=*/true, 0)), places(sources.argsort()) {}

Dispatcher::Dispatcher(at::Tensor tokens, const at::Tensor& experts, int64_t local_experts,
                       Group group)
    : tokens_(std::move(tokens)),
      group_(std::move(group)),
      top_k_(experts.size(1)),
      by_expert_(experts.flatten()),
      rows_(static_cast<size_t>(group_.size()) * group_.size()),
      rows_by_expert_(local_experts) {
  const int64_t all_experts = local_experts * group_.size();
  const at::Tensor counts = experts.flatten().bincount({}, all_experts).cpu();
  // Each rank reports its rows for each expert, and then whether its tokens need a gradient.
  std::vector<int64_t> reports(counts.const_data_ptr<int64_t>(),
                               counts.const_data_ptr<int64_t>() + all_experts);
  reports.push_back(tokens_.requires_grad() ? 1 : 0);
  if (group_.size() > 1) {
    torch_ext::before_collective(torch_ext::kAllDataRanks);
    const torch_ext::NoDispatchGuard no_dispatch;
    reports = comm::gather_numbers(group_, reports, "the experts' numbers of rows");
  }
  std::vector<int64_t> keys;  // the local expert of each row that arrives
  const bool is_in_order = group_.size() == 1 || local_experts == 1;
  for (int64_t sender = 0; sender < group_.size(); ++sender) {
    const auto report = std::span(reports).subspan(sender * (all_experts + 1), all_experts + 1);
    // If any rank waits for its tokens' gradient, all must take part in that exchange.
    if (report.back() == 1 && !tokens_.requires_grad()) tokens_ = tokens_.detach().requires_grad_();
    for (int64_t expert = 0; expert < all_experts; ++expert) {
      const int64_t holder = expert / local_experts;
      rows_[sender * group_.size() + holder] += report[expert];
      if (holder != group_.rank()) continue;
      rows_by_expert_[expert % local_experts] += report[expert];
      if (!is_in_order) keys.insert(keys.end(), report[expert], expert % local_experts);
    }
  }
  if (!is_in_order)
    by_local_expert_ = Order(device::move_to(at::tensor(keys), experts.device(), at::kLong));
}

at::Tensor Dispatcher::dispatch() const {
  const at::Tensor rows =
      exchange_rows(ReorderRows::apply(tokens_, by_expert_.sources, by_expert_.places, top_k_),
                    rows_, group_, true);
  const auto& [sources, places] = by_local_expert_;
  return sources.defined() ? ReorderRows::apply(rows, sources, places, 1) : rows;
}

at::Tensor Dispatcher::collect(const at::Tensor& results) const {
  const auto& [sources, places] = by_local_expert_;
  const at::Tensor rows =
      exchange_rows(sources.defined() ? ReorderRows::apply(results, places, sources, 1) : results,
                    rows_, group_, false);
  return ReorderRows::apply(rows, by_expert_.places, by_expert_.sources, 1)
      .unflatten(0, {rows.size(0) / top_k_, top_k_});
}

}  // namespace deepshard::parallel
