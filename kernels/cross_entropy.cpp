#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/torch_ext/backend_kernels.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/autograd.h>

namespace deepshard::kernels {
namespace {

gpu::Logits describe_logits(const Predictions& rows) {
  return {rows.logits.const_data_ptr(), element_type_of(rows.logits), rows.logits.size(1),
          rows.classes};
}

/// Calls work(kernels, logits, row) for each row, on the CPU.
template <class Work>
void for_each_prediction(const at::Tensor& logits, const Work& work) {
  const int64_t width = logits.size(1);
  cpu::with_row_kernels(logits, [&]<class Element>(const auto& kernels, Element) {
    const auto* values = static_cast<const Element*>(logits.const_data_ptr());
    cpu::for_each_row(logits.size(0), width,
                      [&](int64_t row) { work(kernels, values + row * width, row); });
  });
}

struct RowLosses : torch::autograd::Function<RowLosses> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                            int64_t classes, const at::Tensor& targets, bool expendable) {
    const at::Tensor sums = log_sum_exps({logits, classes, targets});
    context->save_for_backward({logits, targets, sums});
    context->saved_data["classes"] = classes;
    context->saved_data["expendable"] = expendable;
    return sums.sub(logits.gather(1, targets.unsqueeze(1)).squeeze(1));
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Predictions rows{saved[0], context->saved_data["classes"].toInt(), saved[1]};
    const at::Tensor factors = gradients[0].contiguous();
    if (at::GradMode::is_enabled())
      return {differentiable_loss_gradient(rows, factors), {}, {}, {}};
    const bool reuses = context->saved_data["expendable"].toBool() &&
                        !torch_ext::BackwardState::current().keeps_graph;
    const at::Tensor gradient =
        reuses ? rows.logits.detach() : at::empty_like(rows.logits, at::MemoryFormat::Contiguous);
    write_loss_gradient(rows, saved[2], factors, gradient);
    return {gradient, {}, {}, {}};
  }
};

}  // namespace

bool fits_loss_kernels(const at::Tensor& tensor) {
  return fits_accelerator(tensor) || cpu::fits_row_kernels(tensor);
}

at::Tensor row_losses(const Predictions& rows, bool expendable) {
  return RowLosses::apply(rows.logits, rows.classes, rows.targets.contiguous(), expendable);
}

std::optional<at::Tensor> sum_of_cross_entropies(const at::Tensor& logits,
                                                 const at::Tensor& targets, int64_t ignore_index) {
  if (!cpu::uses_fused_kernels() || !torch_ext::are_ordinary({logits, targets}) ||
      !cpu::is_packed(logits) || logits.dim() == 0 || !targets.is_cpu() ||
      targets.scalar_type() != at::kLong || targets.numel() * logits.size(-1) != logits.numel())
    return std::nullopt;
  const int64_t classes = logits.size(-1);
  const at::Tensor ignored = targets.flatten().eq(ignore_index);
  const at::Tensor ids = targets.flatten().masked_fill(ignored, 0);
  if (ids.lt(0).logical_or(ids.ge(classes)).any().item<bool>()) return std::nullopt;
  // The caller may still edit the logits. Their gradient takes the copy's place.
  return row_losses({logits.view({-1, classes}).clone(), classes, ids}, true)
      .masked_fill(ignored, 0)
      .sum();
}

at::Tensor log_sum_exps(const Predictions& rows) {
  at::Tensor sums = at::empty({rows.logits.size(0)}, rows.logits.options().dtype(at::kFloat));
  auto* results = sums.mutable_data_ptr<float>();
  if (rows.logits.is_cpu()) {
    for_each_prediction(rows.logits, [&](const auto& kernels, const auto* logits, int64_t row) {
      results[row] = kernels.log_sum_exp(logits, rows.classes);
    });
  } else {
    launch(gpu::LogSumExp{describe_logits(rows), results}, sums.numel(), {{rows.logits}, {sums}});
  }
  return sums;
}

void write_loss_gradient(const Predictions& rows, const at::Tensor& log_sums,
                         const at::Tensor& factors, const at::Tensor& out) {
  const auto* sums = log_sums.const_data_ptr<float>();
  const auto* targets = rows.targets.const_data_ptr<int64_t>();
  const auto* scales = factors.const_data_ptr<float>();
  if (!out.is_cpu()) {
    return launch(
        gpu::LossGradient{describe_logits(rows), sums, targets, scales, out.mutable_data_ptr()},
        out.size(0), {{rows.logits, log_sums, rows.targets, factors}, {out}});
  }
  void* const first_row = out.mutable_data_ptr();
  for_each_prediction(
      rows.logits, [&]<class Element>(const auto& kernels, const Element* logits, int64_t row) {
        Element* out_row = static_cast<Element*>(first_row) + row * out.size(1);
        kernels.loss_gradient(logits, sums[row], targets[row], scales[row], out_row, rows.classes);
        std::fill(out_row + rows.classes, out_row + out.size(1), Element{});
      });
}

at::Tensor differentiable_loss_gradient(const Predictions& rows, const at::Tensor& factors) {
  const at::Tensor column = factors.unsqueeze(1);
  const at::Tensor real = rows.logits.narrow(1, 0, rows.classes)
                              .softmax(1, at::kFloat)
                              .mul(column)
                              .scatter_add(1, rows.targets.unsqueeze(1), column.neg());
  return at::constant_pad_nd(real, {0, rows.logits.size(1) - rows.classes}).to(rows.logits.dtype());
}

}  // namespace deepshard::kernels
