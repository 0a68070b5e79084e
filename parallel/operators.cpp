#include <ATen/ops/empty.h>
#include <deepshard/comm/failure.h>
#include <deepshard/common/fail.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/graph_collectives.h>
#include <fmt/ranges.h>
#include <torch/autograd.h>

namespace deepshard::parallel {
namespace {

using at::Tensor;
using Exchange = Tensor (*)(const Tensor&, const Group&);

Tensor identity(const Tensor& x, const Group& /*group*/) { return x.view_as(x); }

bool spans_samples(const Group& group) {
  return comm::samples_of(group) == comm::Samples::different;
}

Tensor sum_over_ranks(const Tensor& x, const Group& group) {
  const CollectiveOptions call{comm::samples_of(group) == comm::Samples::same
                                   ? "a tensor-parallel sum"
                                   : "a data-parallel sum"};
  if (spans_samples(group)) torch_ext::before_collective(group.size());
  if (comm::samples_of(group) == comm::Samples::split)
    torch_ext::before_collective(torch_ext::kAllDataRanks);
  Tensor total = x.clone(at::MemoryFormat::Contiguous);
  if (!total.is_cpu() || group.size() == 2 || total.numel() % group.size() != 0) {
    group.all_reduce(total, call);
  } else {  // the same bits, with less traffic
    group.reduce_scatter(total.view({group.size(), total.numel() / group.size()})[group.rank()],
                         total, {}, call);
    group.all_gather(total, call);
  }
  return total;
}

Tensor join(const Tensor& x, const Group& group) {
  if (spans_samples(group)) {
    comm::advise_on_mismatch(
        "a gather of ",
        "parallel::gather needs the same shape on all ranks. An epoch's last micro-batches may "
        "differ in size; DataOptions::drop_last leaves them out");
    torch_ext::before_collective(group.size());
  }
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.insert(sizes.begin(), group.size());
  const Tensor parts = at::empty(sizes, x.options());
  parts[group.rank()].copy_(x);
  group.all_gather(parts, {fmt::format("a gather of [{}]", fmt::join(x.sizes(), ", "))});
  return parts.movedim(0, -2).flatten(-2).clone(at::MemoryFormat::Contiguous);
}

Tensor local_part(const Tensor& x, const Group& group) {
  const int64_t length = x.size(-1) / group.size();
  return x.narrow(-1, group.rank() * length, length).clone(at::MemoryFormat::Contiguous);
}

Tensor gather_last(const Tensor& x, const Group& group) { return gather(x, group); }
Tensor scatter_last(const Tensor& x, const Group& group) { return scatter(x, group); }

Tensor join_rows(const Tensor& x, const Group& group) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes[0] *= group.size();
  Tensor all = at::empty(sizes, x.options());
  all.narrow(0, group.rank() * x.size(0), x.size(0)).copy_(x);
  group.all_gather(all, {"a tensor-parallel gather of tokens"});
  return all;
}

Tensor local_rows(const Tensor& x, const Group& group) {
  const int64_t length = x.size(0) / group.size();
  return x.narrow(0, group.rank() * length, length).clone(at::MemoryFormat::Contiguous);
}

Tensor gather_first(const Tensor& x, const Group& group) { return gather(x, group, 0); }
Tensor scatter_first(const Tensor& x, const Group& group) { return scatter(x, group, 0); }

Tensor sum_of_local_rows(const Tensor& x, const Group& group) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes[0] /= group.size();
  Tensor total = at::empty(sizes, x.options());
  group.reduce_scatter(total, x.contiguous(), {}, {"a tensor-parallel sum of tokens"});
  return total;
}

/// Returns the gradient of all data-parallel ranks' losses, each with its weight in their mean. The
/// engine multiplies whatever reaches this rank's parameters by this rank's loss weight, so that is
/// divided out.
Tensor weighted_sum(const Tensor& gradient, const Group& group) {
  const double weight = torch_ext::ExecutionContext::current().loss_weight;
  const Tensor wide = gradient.to(c10::promoteTypes(gradient.scalar_type(), at::kFloat));
  // A loss whose count is 0 may be NaN.
  const Tensor total = sum(weight == 0 ? at::zeros_like(wide) : wide.mul(weight), group);
  return total.div(weight == 0 ? 1 : weight).to(gradient.dtype());
}

Tensor sum_of_gradients(const Tensor& gradient, const Group& group) {
  if (comm::samples_of(group) == comm::Samples::split)
    return sum(gradient, group);  // equal weights
  if (torch_ext::ExecutionContext::current().loss_weight == 0) {
    fail(
        "backward got a count of 0, but other ranks' losses depend on this rank's samples, through "
        "parallel::gather, parallel::sum or sync_batch_norm; give every rank samples that count");
  }
  return weighted_sum(gradient, group);
}

Tensor local_part_of_gradients(const Tensor& gradient, const Group& group) {
  return local_part(sum_of_gradients(gradient, group), group);
}

/// Returns whether a gradient will flow through `x` among ranks that see different samples or
/// tokens.
bool is_data_parallel(const Tensor& x, const Group& group) {
  if (group.size() == 1 || !x.requires_grad() || !at::GradMode::is_enabled()) return false;
  const comm::Samples samples = comm::samples_of(group);
  if (samples == comm::Samples::mixed) {
    fail(
        "a differentiable collective needs ranks that all see the same samples, or all different "
        "ones; pass the engine's mesh().tensor() or mesh().data()");
  }
  return samples != comm::Samples::same;
}

struct Adjoint : torch::CustomClassHolder {
  Adjoint(Exchange function, Group ranks) : exchange(function), group(std::move(ranks)) {}

  Exchange exchange;
  Group group;
};

/// The autograd function of a linear exchange, whose gradient is another such exchange.
struct TensorParallelExchange : torch::autograd::Function<TensorParallelExchange> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        Exchange exchange, Exchange adjoint, const Group& group) {
    context->saved_data["adjoint"] =
        c10::IValue::make_capsule(c10::make_intrusive<Adjoint>(adjoint, group));
    return exchange(x, group);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["adjoint"].toCapsule();
    const auto& adjoint = dynamic_cast<const Adjoint&>(*capsule);
    return {adjoint.exchange(gradients[0], adjoint.group), {}, {}, {}};
  }
};

Tensor apply(const Tensor& x, Exchange exchange, Exchange adjoint, const Group& group) {
  if (group.size() == 1) return x;
  Tensor result = TensorParallelExchange::apply(x, exchange, adjoint, group);
  if (spans_samples(group)) torch_ext::mark_collective(result, group.size());
  return result;
}

}  // namespace

Tensor share(const Tensor& replicated, const Group& group) {
  return is_data_parallel(replicated, group) ? replicated : apply(replicated, identity, sum, group);
}

Tensor sum(const Tensor& local, const Group& group) {
  return apply(local, sum_over_ranks, is_data_parallel(local, group) ? sum_of_gradients : share,
               group);
}

Tensor sum_without_samples(const Tensor& local, const Group& group) {
  return apply(local, sum_over_ranks, weighted_sum, group);
}

Tensor gather(const Tensor& local, const Group& group, int64_t dim) {
  if (local.dim() == 0) fail("parallel::gather needs a tensor of one or more dimensions");
  if (dim == 0 && comm::samples_of(group) == comm::Samples::same)
    return apply(local, join_rows, scatter_first, group);
  if (c10::maybe_wrap_dim(dim, local.dim()) != local.dim() - 1)
    return gather(local.movedim(dim, -1), group).movedim(-1, dim).contiguous();
  return apply(local, join, is_data_parallel(local, group) ? local_part_of_gradients : scatter_last,
               group);
}

Tensor gather_and_share(const Tensor& local, const Group& group) {
  return apply(local, join_rows, sum_and_scatter, group);
}

Tensor sum_and_scatter(const Tensor& local, const Group& group) {
  return apply(local, sum_of_local_rows, gather_and_share, group);
}

Tensor scatter(const Tensor& replicated, const Group& group, int64_t dim) {
  if (replicated.dim() == 0 || replicated.size(dim) % group.size() != 0) {
    fail("parallel::scatter needs a {}dimension that {} ranks divide", dim == -1 ? "last " : "",
         group.size());
  }
  if (dim == 0 && comm::samples_of(group) == comm::Samples::same)
    return apply(replicated, local_rows, gather_first, group);
  if (c10::maybe_wrap_dim(dim, replicated.dim()) != replicated.dim() - 1)
    return scatter(replicated.movedim(dim, -1), group).movedim(-1, dim).contiguous();
  if (is_data_parallel(replicated, group)) return local_part(replicated, group);
  return apply(replicated, local_part, gather_last, group);
}

}  // namespace deepshard::parallel
