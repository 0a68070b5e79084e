#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/torch_ext/custom_operator.h>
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

/// Returns the sum of the counted rows' losses, and its gradients for the hidden state and the
/// weight. Those that are not wanted are empty.
std::tuple<at::Tensor, at::Tensor, at::Tensor> blockwise_loss(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
    const at::Tensor& counted, int64_t classes, int64_t block, double cap, bool for_hidden,
    bool for_weight) {
  std::vector<at::Tensor> losses;
  std::vector<at::Tensor> of_hidden;
  const at::Tensor of_weight =
      at::empty({for_weight ? weight.size(0) : 0, weight.size(1)}, counted.options());
  for (int64_t at = 0; at < hidden.size(0); at += block) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, at, at + block); };
    const Predictions rows{soft_cap(at::linear(part(hidden), weight), cap), classes, part(targets)};
    const at::Tensor sums = log_sum_exps(rows);
    losses.push_back(sums.sub(rows.logits.gather(1, rows.targets.unsqueeze(1)).squeeze(1)));
    if (!for_hidden && !for_weight) continue;
    const at::Tensor& gradient = rows.logits;
    const at::Tensor slope = cap > 0 ? soft_cap_slope(rows.logits, cap) : at::Tensor();
    write_loss_gradient(rows, sums, part(counted), gradient);
    if (slope.defined()) gradient.mul_(slope);
    if (for_hidden) of_hidden.push_back(gradient.mm(weight));
    if (!for_weight || cpu::matmul_into_fp32(of_weight, gradient.t(), part(hidden), at > 0))
      continue;
    if (at == 0) of_weight.zero_();
    if (weight.scalar_type() == at::kFloat) {
      of_weight.addmm_(gradient.t(), part(hidden));
    } else {
      of_weight.add_(gradient.t().mm(part(hidden)));
    }
  }
  return {at::cat(losses).masked_fill(counted.eq(0), 0).sum(),
          for_hidden ? at::cat(of_hidden) : at::empty({0}, hidden.options()), of_weight};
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
    // As one operator, it reads a sharded weight as often as a rank with fewer rows does.
    static const torch_ext::CustomOperator<blockwise_loss> op(
        "head_loss(Tensor hidden, Tensor weight, Tensor targets, Tensor counted, int classes, "
        "int block, float cap, bool for_hidden, bool for_weight) -> (Tensor, Tensor, Tensor)",
        {.is_matmul = true});
    const at::Tensor counted = ignored.logical_not().to(at::kFloat);
    const auto [loss, of_hidden, of_weight] =
        op(hidden, weight, targets, counted, plan.classes, plan.rows, plan.cap, plan.for_hidden,
           plan.for_weight);
    context->save_for_backward({hidden, weight, targets, counted,
                                plan.for_hidden ? of_hidden : at::Tensor(),
                                plan.for_weight ? of_weight : at::Tensor()});
    context->saved_data["classes"] = plan.classes;
    context->saved_data["cap"] = plan.cap;
    return loss.clone();  // a checkpointed region may hold the original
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
int64_t head_block_rows(int64_t classes, int64_t element_size, bool on_accelerator) {
  return std::max<int64_t>(
      128, (on_accelerator ? int64_t{256} << 20 : (32 << 20) / element_size) / classes);
}

at::Tensor head_loss(const Head& head, std::optional<int64_t> rows_per_block) {
  const auto& [hidden, weight, classes, targets, ignored, cap] = head;
  const at::ScalarType type = linear_compute_type(weight);
  if (!rows_per_block) {
    const int64_t rows = hidden.size(0);
    const int64_t block = head_block_rows(
        weight.size(0), static_cast<int64_t>(c10::elementSize(type)), !weight.is_cpu());
    // The results of 16-bit matmuls are summed in fp32.
    const int64_t copies = type == at::kFloat ? 1 : 3;
    const bool holds_gradient = at::GradMode::is_enabled() && weight.requires_grad();
    if (rows > block + (holds_gradient ? copies * weight.size(1) : 0))
      rows_per_block = (rows - 1) / ((rows - 1) / block + 1) + 1;  // so that none is small
  }
  const torch_ext::DispatchModeGuard once(torch_ext::DispatchLevel::matmul,
                                          torch_ext::current_pass().head_mode);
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
