#include <ATen/ops/empty.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/parallel/operators.h>
#include <torch/csrc/autograd/custom_function.h>

namespace deepshard::parallel {
namespace {

using at::Tensor;
using Exchange = Tensor (*)(const Tensor&, const Group&);

Tensor pass_on(const Tensor& x, const Group& /*group*/) { return x.view_as(x); }

Tensor add_up(const Tensor& x, const Group& group) {
  const Call call{"a tensor-parallel sum"};
  Tensor total = x.clone(at::MemoryFormat::Contiguous);
  if (group.size() == 2 || total.numel() % group.size() != 0) {
    group.all_reduce(total, call);
  } else {  // the same bits, with less traffic
    group.reduce_scatter(total.view({group.size(), total.numel() / group.size()})[group.rank()],
                         total, {}, call);
    group.all_gather(total, call);
  }
  return total;
}

Tensor join(const Tensor& x, const Group& group) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.insert(sizes.begin(), group.size());
  const Tensor parts = at::empty(sizes, x.options());
  parts[group.rank()].copy_(x);
  group.all_gather(parts, {"a tensor-parallel gather"});
  return parts.movedim(0, -2).flatten(-2).clone(at::MemoryFormat::Contiguous);
}

Tensor own_part(const Tensor& x, const Group& group) {
  const int64_t length = x.size(-1) / group.size();
  return x.narrow(-1, group.rank() * length, length).clone(at::MemoryFormat::Contiguous);
}

struct Adjoint : torch::CustomClassHolder {
  Adjoint(Exchange function, Group ranks) : exchange(function), group(std::move(ranks)) {}

  Exchange exchange;
  Group group;
};

/// A linear exchange, whose gradient is another of them.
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
  return group.size() == 1 ? x : TensorParallelExchange::apply(x, exchange, adjoint, group);
}

}  // namespace

Tensor share(const Tensor& replicated, const Group& group) {
  return apply(replicated, pass_on, sum, group);
}

Tensor sum(const Tensor& own, const Group& group) { return apply(own, add_up, share, group); }

Tensor gather(const Tensor& own, const Group& group) {
  if (own.dim() == 0) fail("parallel::gather needs a tensor of one or more dimensions");
  return apply(own, join, scatter, group);
}

Tensor scatter(const Tensor& replicated, const Group& group) {
  if (replicated.dim() == 0 || replicated.size(-1) % group.size() != 0) {
    fail("parallel::scatter needs a last dimension that {} ranks divide", group.size());
  }
  return apply(replicated, own_part, gather, group);
}

}  // namespace deepshard::parallel
