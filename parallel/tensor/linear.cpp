#include <ATen/ops/linear.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/linear.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::parallel {

ParallelLinear::ParallelLinear(const at::Tensor& full_weight, const at::Tensor& full_bias,
                               Group group, const Layout& layout)
    : SplitModule(std::move(group)), layout_(layout) {
  const bool by_outputs = layout.split == Layout::outputs;
  const auto along = [&](int64_t dim) { return Split{dim, layout.pieces, false, layout.sections}; };
  weight = register_split("weight", full_weight, along(by_outputs != layout.transposed ? 0 : 1),
                          full_weight.requires_grad());
  if (!full_bias.defined()) return;
  bias = by_outputs
             ? register_split("bias", full_bias, along(0), full_bias.requires_grad())
             : register_parameter("bias", full_bias.detach().clone(), full_bias.requires_grad());
}

at::Tensor ParallelLinear::forward(const at::Tensor& input) {
  return forward_with_addend(input, {});
}

at::Tensor ParallelLinear::forward_with_addend(const at::Tensor& input, const at::Tensor& addend) {
  if (layout_.split == Layout::outputs) return multiply(share_input(input), addend);
  if (group().size() == 1) return with_bias(input, addend);
  if (layout_.replicated_ends) require_replicated(input);
  return add_bias(
      sum(affine(layout_.replicated_ends ? scatter(input, group()) : input, addend), group()));
}

at::Tensor ParallelLinear::forward_scattered(const at::Tensor& input,
                                             const at::Tensor& addend) const {
  const at::Tensor rows = sum_and_scatter(affine(input, addend), group());
  return bias.defined() ? rows.add(share(bias, group()).to(rows.dtype())) : rows;
}

at::Tensor ParallelLinear::share_input(const at::Tensor& input) {
  require_replicated(input);
  return share(input, group());
}

at::Tensor ParallelLinear::multiply(const at::Tensor& shared, const at::Tensor& addend) const {
  at::Tensor local = with_bias(shared, addend);
  if (!layout_.replicated_ends) return local;
  return gather(local.unflatten(-1, {layout_.pieces, local.size(-1) / layout_.pieces}), group())
      .flatten(-2);
}

at::Tensor ParallelLinear::affine(const at::Tensor& input, const at::Tensor& shift) const {
  if (!layout_.transposed) return at::linear(input, weight, shift);
  if (input.dim() != 2) return at::linear(input, weight.t(), shift);
  return shift.defined() ? shift.addmm(input, weight) : input.mm(weight);
}

at::Tensor ParallelLinear::with_bias(const at::Tensor& input, const at::Tensor& addend) const {
  // Adding a small addend to the bias first would round it away.
  return addend.defined() ? add_bias(affine(input, addend)) : affine(input, bias);
}

at::Tensor ParallelLinear::add_bias(const at::Tensor& product) const {
  return bias.defined() ? product.add(bias.to(product.dtype())) : product;  // as autocast would
}

ColumnLinearImpl::ColumnLinearImpl(const torch::nn::Linear& full, Group group,
                                   ColumnOptions options)
    : ParallelLinear(full->weight, full->bias, std::move(group),
                     {.split = Layout::outputs,
                      .pieces = options.pieces,
                      .replicated_ends = options.gather_output}) {}

RowLinearImpl::RowLinearImpl(const torch::nn::Linear& full, Group group, RowOptions options)
    : ParallelLinear(full->weight, full->bias, std::move(group),
                     {.split = Layout::inputs, .replicated_ends = options.scatter_input}) {}

}  // namespace deepshard::parallel
