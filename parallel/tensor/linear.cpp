#include <ATen/ops/linear.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/linear.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::parallel {

ColumnLinearImpl::ColumnLinearImpl(const torch::nn::Linear& whole, Group group,
                                   ColumnOptions options)
    : SplitModule(std::move(group)), options_(options) {
  const Split rows{.dim = 0, .pieces = options.pieces};
  weight = register_split("weight", whole->weight, rows, whole->weight.requires_grad());
  if (whole->bias.defined())
    bias = register_split("bias", whole->bias, rows, whole->bias.requires_grad());
}

at::Tensor ColumnLinearImpl::forward(const at::Tensor& input) {
  require_replicated(input);
  at::Tensor own = at::linear(share(input, group()), weight, bias);
  if (!options_.gather_output) return own;
  return gather(own.unflatten(-1, {options_.pieces, own.size(-1) / options_.pieces}), group())
      .flatten(-2);
}

RowLinearImpl::RowLinearImpl(const torch::nn::Linear& whole, Group group, RowOptions options)
    : SplitModule(std::move(group)), options_(options) {
  weight = register_split("weight", whole->weight, {.dim = 1}, whole->weight.requires_grad());
  if (whole->bias.defined())
    bias = register_parameter("bias", whole->bias.detach().clone(), whole->bias.requires_grad());
}

at::Tensor RowLinearImpl::forward(const at::Tensor& input) {
  if (group().size() == 1) return at::linear(input, weight, bias);
  if (options_.scatter_input) require_replicated(input);
  const at::Tensor total =
      sum(at::linear(options_.scatter_input ? scatter(input, group()) : input, weight), group());
  return bias.defined() ? total.add(bias.to(total.dtype())) : total;  // as autocast would
}

}  // namespace deepshard::parallel
