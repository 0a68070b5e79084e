#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/row_losses.h>
#include <torch/csrc/autograd/custom_function.h>

namespace deepshard::device {
namespace {

grid::Logits describe_logits(const at::Tensor& logits, int64_t classes) {
  return {logits.const_data_ptr(), grid_type_of(logits), logits.size(1), classes};
}

/// For a backward pass that is itself to be differentiated.
at::Tensor loss_gradient_with_operators(const at::Tensor& logits, int64_t classes,
                                        const at::Tensor& targets, const at::Tensor& factors) {
  const at::Tensor column = factors.unsqueeze(1);
  const at::Tensor real = logits.narrow(1, 0, classes)
                              .softmax(1, at::kFloat)
                              .mul(column)
                              .scatter_add(1, targets.unsqueeze(1), column.neg());
  return at::constant_pad_nd(real, {0, logits.size(1) - classes}).to(logits.dtype());
}

struct RowLosses : torch::autograd::Function<RowLosses> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                            int64_t classes, const at::Tensor& targets) {
    const at::Tensor sums = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
    launch(grid::LogSumExp{describe_logits(logits, classes), sums.mutable_data_ptr<float>()},
           logits.size(0), {{logits}, {sums}});
    context->save_for_backward({logits, targets, sums});
    context->saved_data["classes"] = classes;
    return sums.sub(logits.gather(1, targets.unsqueeze(1)).squeeze(1));
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const at::Tensor& targets = saved[1];
    const at::Tensor& sums = saved[2];
    const int64_t classes = context->saved_data["classes"].toInt();
    const at::Tensor factors = gradients[0].contiguous();
    if (at::GradMode::is_enabled())
      return {loss_gradient_with_operators(logits, classes, targets, factors), {}, {}};
    const at::Tensor gradient = at::empty_like(logits, at::MemoryFormat::Contiguous);
    launch(grid::LossGradient{describe_logits(logits, classes), sums.const_data_ptr<float>(),
                              targets.const_data_ptr<int64_t>(), factors.const_data_ptr<float>(),
                              gradient.mutable_data_ptr()},
           logits.size(0), {{logits, sums, targets, factors}, {gradient}});
    return {gradient, {}, {}};
  }
};

}  // namespace

at::Tensor row_losses(const at::Tensor& logits, int64_t classes, const at::Tensor& targets) {
  return RowLosses::apply(logits, classes, targets.contiguous());
}

}  // namespace deepshard::device
