#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/kernels/grouped_linear.h>
#include <deepshard/parallel/expert/dispatcher.h>
#include <deepshard/parallel/expert/experts.h>
#include <deepshard/torch_ext/gradient_hooks.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <torch/autograd.h>

namespace deepshard::parallel {
namespace {

at::Tensor run_grouped(const at::Tensor& tokens, const Routing& routing, const at::Tensor& gate_up,
                       const at::Tensor& down, const Group& group) {
  const Dispatcher dispatcher(tokens, routing.experts, gate_up.size(0), group);
  const std::vector<at::Tensor> halves =
      kernels::grouped_linear(dispatcher.dispatch(), gate_up, dispatcher.rows_by_expert())
          .chunk(2, 1);
  const at::Tensor results = dispatcher.collect(
      kernels::grouped_linear(kernels::gated(kernels::Gate::silu, halves[0], halves[1]), down,
                              dispatcher.rows_by_expert()));
  return results.mul(routing.weights.to(results.dtype()).unsqueeze(2)).sum(1);
}

struct ExpertRanks : torch::CustomClassHolder {
  explicit ExpertRanks(Group ranks) : group(std::move(ranks)) {}
  Group group;
};

/// Gives each rank all the experts' weights.
struct GatherExperts : torch::autograd::Function<GatherExperts> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& local,
                            const Group& group) {
    context->saved_data["ranks"] =
        c10::IValue::make_capsule(c10::make_intrusive<ExpertRanks>(group));
    at::Tensor all = local.repeat({group.size(), 1, 1});
    group.all_gather(all, {"verify: the experts"});
    return all;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["ranks"].toCapsule();
    const Group& group = dynamic_cast<const ExpertRanks&>(*capsule).group;
    const at::Tensor sum = weighted_by_loss(gradients[0]).clone(at::MemoryFormat::Contiguous);
    group.all_reduce(sum, {"verify: the experts' gradients"});
    return {sum.chunk(group.size()) [group.rank()], {}};
  }
};

/// This is `verify`'s reference: an undivided layer, which runs one expert after another.
at::Tensor run_plainly(const at::Tensor& tokens, const Routing& routing, const at::Tensor& gate_up,
                       const at::Tensor& down, const Group& group) {
  const auto each_of = [&](const at::Tensor& local) {
    return (group.size() == 1 ? local : GatherExperts::apply(local, group)).unbind();
  };
  const std::vector<at::Tensor> ups = each_of(gate_up);
  const std::vector<at::Tensor> downs = each_of(down);
  at::Tensor sum = at::zeros(tokens.sizes(), routing.weights.options());
  at::ScalarType type = tokens.scalar_type();
  for (int64_t expert = 0; expert < std::ssize(ups); ++expert) {
    const std::vector<at::Tensor> where = at::where(routing.experts.eq(expert));
    const auto halves = at::linear(tokens.index_select(0, where[0]), ups[expert]).chunk(2, 1);
    const at::Tensor result = at::linear(at::silu(halves[0]).mul(halves[1]), downs[expert]);
    type = result.scalar_type();
    sum = sum.index_add(0, where[0],
                        result.mul(routing.weights.index({where[0], where[1]}).unsqueeze(1)));
  }
  return sum.to(type);
}

}  // namespace

at::Tensor run_experts(const at::Tensor& tokens, const Routing& routing, const at::Tensor& gate_up,
                       const at::Tensor& down, const Group& group) {
  return torch_ext::cross_checked(tokens, [&] {
    const auto run = torch_ext::in_reference_forward() ? run_plainly : run_grouped;
    if (group.size() == 1) return run(tokens, routing, gate_up, down, group);
    return run(tokens, routing, torch_ext::marked_alias(gate_up), torch_ext::marked_alias(down),
               group);
  });
}

}  // namespace deepshard::parallel
