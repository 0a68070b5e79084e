#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <deepshard/torch_ext/storages.h>
#include <torch/autograd.h>

namespace deepshard::kernels {
namespace {

/// Returns the type that a linear layer computes in.
at::ScalarType linear_compute_type(const at::Tensor& operand) {
  const c10::DeviceType where = operand.device().type();
  return at::autocast::is_autocast_enabled(where) ? at::autocast::get_autocast_dtype(where)
                                                  : operand.scalar_type();
}

/// Returns the derivative of `soft_cap`, from its result.
at::Tensor soft_cap_slope(const at::Tensor& capped, double cap) {
  return 1 - capped.div(cap).square();
}

struct BlockwiseLoss : torch::autograd::Function<BlockwiseLoss> {
  struct Plan {
    int64_t classes;
    int64_t rows;
    bool for_hidden;
    bool for_weight;
    double cap;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& targets,
                            const at::Tensor& ignored, const Plan& plan) {
    // Selective activation checkpointing would save the logits of every block.
    const torch_ext::DispatchModeGuard unsaved(torch_ext::DispatchLevel::matmul, nullptr);
    // A sharded weight must be read as often as on a rank with fewer rows: once in each pass.
    const at::Tensor matrix = torch_ext::is_sharded(weight) ? weight.clone() : weight;
    const at::Tensor counted = ignored.logical_not().to(at::kFloat);
    std::vector<at::Tensor> losses;
    std::vector<at::Tensor> of_hidden;
    at::Tensor of_weight;
    if (plan.for_weight) of_weight = at::zeros(weight.sizes(), counted.options());
    for (int64_t at = 0; at < hidden.size(0); at += plan.rows) {
      const auto part = [&](const at::Tensor& all) { return all.slice(0, at, at + plan.rows); };
      const Predictions rows{soft_cap(at::linear(part(hidden), matrix), plan.cap), plan.classes,
                             part(targets)};
      const at::Tensor sums = log_sum_exps(rows);
      losses.push_back(sums.sub(rows.logits.gather(1, rows.targets.unsqueeze(1)).squeeze(1)));
      if (!plan.for_hidden && !plan.for_weight) continue;
      const at::Tensor& gradient = rows.logits;
      const at::Tensor slope = plan.cap > 0 ? soft_cap_slope(rows.logits, plan.cap) : at::Tensor();
      write_loss_gradient(rows, sums, part(counted), gradient);
      if (slope.defined()) gradient.mul_(slope);
      if (plan.for_hidden) of_hidden.push_back(gradient.mm(matrix));
      if (plan.for_weight && weight.scalar_type() == at::kFloat) {
        of_weight.addmm_(gradient.t(), part(hidden));
      } else if (plan.for_weight) {
        of_weight.add_(gradient.t().mm(part(hidden)));
      }
    }
    context->save_for_backward({hidden, weight, targets, counted,
                                plan.for_hidden ? at::cat(of_hidden) : at::Tensor(), of_weight});
    context->saved_data["classes"] = plan.classes;
    context->saved_data["cap"] = plan.cap;
    return at::cat(losses).masked_fill(ignored, 0).sum();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& hidden = saved[0];
    const at::Tensor& weight = saved[1];
    if (at::GradMode::is_enabled()) {
      const double cap = context->saved_data["cap"].toDouble();
      const at::Tensor logits = soft_cap(at::linear(hidden, weight), cap);
      at::Tensor gradient = differentiable_loss_gradient(
          {logits, context->saved_data["classes"].toInt(), saved[2]},
          gradients[0].expand_as(saved[3]).masked_fill(saved[3].eq(0), 0));
      if (cap > 0) gradient = gradient * soft_cap_slope(logits, cap);
      return {gradient.mm(weight), gradient.t().mm(hidden), {}, {}, {}};
    }
    if (saved[4].defined() && torch_ext::is_sharded(weight)) weight.slice(0, 0, 1).clone();
    // The mean of no rows has an infinite factor, but no gradient.
    const at::Tensor factor = gradients[0].masked_fill(saved[3].sum().eq(0), 0);
    const auto scaled = [&](const at::Tensor& sum) {
      if (!sum.defined()) return sum;
      return torch_ext::BackwardState::current().keeps_graph ? sum.mul(factor) : sum.mul_(factor);
    };
    return {scaled(saved[4]), scaled(saved[5]), {}, {}, {}};
  }
};

}  // namespace

at::Tensor soft_cap(const at::Tensor& logits, double cap) {
  return cap > 0 ? logits.div(cap).tanh_().mul(cap) : logits;
}

bool fits_head_loss(const at::Tensor& hidden, const at::Tensor& weight) {
  return fits_loss_kernels(weight) && hidden.device() == weight.device() &&
         hidden.is_floating_point() && hidden.element_size() <= 4 && hidden.numel() > 0 &&
         linear_compute_type(hidden) == linear_compute_type(weight) &&
         (!weight.is_cpu() || linear_compute_type(weight) != at::kHalf);
}

/// A GPU needs large matmuls to be busy.
int64_t head_block_rows(int64_t classes, bool on_accelerator) {
  return std::max<int64_t>(128, (int64_t{on_accelerator ? 256 : 8} << 20) / classes);
}

at::Tensor head_loss(const Head& head, std::optional<int64_t> rows_per_block) {
  const auto& [hidden, weight, classes, targets, ignored, cap] = head;
  const at::ScalarType type = linear_compute_type(weight);
  if (!rows_per_block) {
    const int64_t block = head_block_rows(weight.size(0), !weight.is_cpu());
    // The results of 16-bit matmuls are summed in fp32.
    const int64_t copies = (type == at::kFloat ? 1 : 3) + (torch_ext::is_sharded(weight) ? 1 : 0);
    const bool holds_gradient = at::GradMode::is_enabled() && weight.requires_grad();
    if (hidden.size(0) > block + (holds_gradient ? copies * weight.size(1) : 0))
      rows_per_block = block;
  }
  // In fp16, a gradient that is computed before the loss scale is known would underflow.
  if (!rows_per_block || type == at::kHalf) {
    return row_losses({soft_cap(at::linear(hidden, weight), cap), classes, targets}, true)
        .masked_fill(ignored, 0)
        .sum();
  }
  const bool learns = at::GradMode::is_enabled();
  // Only a cast that is needed may count as a use of the weight.
  const auto cast = [&](const at::Tensor& t) { return t.scalar_type() == type ? t : t.to(type); };
  return BlockwiseLoss::apply(
      cast(hidden), cast(weight), targets.contiguous(), ignored,
      BlockwiseLoss::Plan{classes, *rows_per_block, learns && hidden.requires_grad(),
                          learns && weight.requires_grad(), cap});
}

}  // namespace deepshard::kernels
