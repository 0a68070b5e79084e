#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/torch_ext/backend_kernels.h>
#include <deepshard/torch_ext/custom_operator.h>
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

// With this floor, a range that is entirely masked out gets a gradient of 0, and not of 0 / 0.
constexpr double kLowestLogit = -1e30;

at::Tensor targets_logits(const Predictions& rows) {
  return rows.logits.gather(1, rows.targets.unsqueeze(1)).squeeze(1);
}

at::Tensor plain_split_terms(const Predictions& rows) {
  const at::Tensor wide = rows.logits.to(c10::promoteTypes(rows.logits.scalar_type(), at::kFloat));
  return at::stack({wide.narrow(1, 0, rows.classes).clamp_min(kLowestLogit).logsumexp(1),
                    targets_logits({wide, rows.classes, rows.targets})});
}

struct SplitTerms : torch::autograd::Function<SplitTerms> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                            int64_t classes, const at::Tensor& targets) {
    const at::Tensor sums = log_sum_exps({logits, classes, targets}).clamp_min_(kLowestLogit);
    context->save_for_backward({logits, targets, sums});
    context->saved_data["classes"] = classes;
    return at::stack({sums, targets_logits({logits, classes, targets}).to(at::kFloat)});
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Predictions rows{saved[0], context->saved_data["classes"].toInt(), saved[1]};
    if (at::GradMode::is_enabled()) {
      const auto plain = [&](const torch::autograd::variable_list& in) {
        return std::vector{plain_split_terms({in[0], rows.classes, rows.targets})};
      };
      return {torch_ext::differentiable_gradients(plain, {rows.logits}, gradients)[0], {}, {}};
    }
    const at::Tensor factors = gradients[0].contiguous();
    const at::Tensor out = at::empty_like(rows.logits, at::MemoryFormat::Contiguous);
    launch(
        gpu::LossGradient{describe_logits(rows), saved[2].const_data_ptr<float>(),
                          rows.targets.const_data_ptr<int64_t>(), factors.const_data_ptr<float>(),
                          out.mutable_data_ptr(), factors[1].const_data_ptr<float>()},
        out.size(0), {{rows.logits, saved[2], rows.targets, factors}, {out}});
    return {out, {}, {}};
  }
};

}  // namespace

at::Tensor split_loss_terms(const Predictions& rows) {
  if (!cpu::uses_fused_kernels() || !fits_accelerator(rows.logits)) return plain_split_terms(rows);
  return SplitTerms::apply(rows.logits, rows.classes, rows.targets.contiguous());
}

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
