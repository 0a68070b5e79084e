#pragma once

#include <c10/util/Half.h>
#include <deepshard/kernels/gpu/fp8_kernels.h>
#include <deepshard/kernels/gpu/layer_kernels.h>
#include <deepshard/kernels/gpu/loss_kernels.h>
#include <deepshard/kernels/gpu/optimizer_kernels.h>

// Each accelerator kernel is written as what one thread of one block does. The kernels use nothing
// of CUDA's, so tests run this very code on the CPU. If `run` returns a value, a block's values are
// joined with `add` in a fixed order. Then either one thread passes the total to `finish`, or all
// threads pass it to `apply`.
namespace deepshard::kernels::gpu {

DEEPSHARD_ELEMENTWISE float add(float a, float b) { return a + b; }
DEEPSHARD_ELEMENTWISE double add(double a, double b) { return a + b; }

template <class Kernel>
concept AppliesTotal = requires { &Kernel::apply; };

template <class Visitor>
void with_type(Type type, const Visitor& visit) {
  if (type == Type::fp32) return visit(float{});
  if (type == Type::bf16) return visit(Bf16Bits{});
  visit(c10::Half{});
}

template <template <class> class Kernel, class Arguments, class Visitor>
void with_typed_kernel(Type type, const Arguments& task, const Visitor& visit) {
  with_type(type, [&](auto element) { visit(Kernel<decltype(element)>{task}); });
}

template <Rule R, class Visitor>
void with_update_kernel(const Update& task, const Visitor& visit) {
  with_type(task.weight_type, [&](auto weight) {
    with_type(task.gradient_type, [&](auto gradient) {
      visit(UpdateKernel<R, decltype(weight), decltype(gradient)>{task});
    });
  });
}

template <class Element>
using SiluKernel = GatedKernel<Silu, Element>;
template <class Element>
using GeluKernel = GatedKernel<Gelu, Element>;

/// Calls `visit` with the kernel for the task.
template <class Visitor>
void with_kernel(const Task& task, const Visitor& visit) {
  if (const auto* sum = std::get_if<Sum>(&task)) {
    with_type(sum->out_type, [&](auto out) {
      with_type(sum->row_type,
                [&](auto row) { visit(SumKernel<decltype(out), decltype(row)>{*sum}); });
    });
  } else if (const auto* update = std::get_if<Update>(&task)) {
    with_rule(update->rule, [&]<Rule R>() { with_update_kernel<R>(*update, visit); });
  } else if (const auto* forward = std::get_if<LogSumExp>(&task)) {
    with_typed_kernel<LogSumExpKernel>(forward->logits.type, *forward, visit);
  } else if (const auto* backward = std::get_if<LossGradient>(&task)) {
    with_typed_kernel<LossGradientKernel>(backward->logits.type, *backward, visit);
  } else if (const auto* norm = std::get_if<Normalize>(&task)) {
    with_typed_kernel<NormalizeKernel>(norm->rows.type, *norm, visit);
  } else if (const auto* of_input = std::get_if<NormInputGradient>(&task)) {
    with_typed_kernel<NormInputGradientKernel>(of_input->rows.type, *of_input, visit);
  } else if (const auto* of_weight = std::get_if<NormWeightGradient>(&task)) {
    with_typed_kernel<NormWeightGradientKernel>(of_weight->rows.type, *of_weight, visit);
  } else if (const auto* rotate = std::get_if<Rotate>(&task)) {
    with_typed_kernel<RotateKernel>(rotate->type, *rotate, visit);
  } else if (const auto* gated = std::get_if<Gated>(&task)) {
    if (gated->is_silu) return with_typed_kernel<SiluKernel>(gated->type, *gated, visit);
    with_typed_kernel<GeluKernel>(gated->type, *gated, visit);
  } else if (const auto* amax = std::get_if<Amax>(&task)) {
    with_typed_kernel<AmaxKernel>(amax->input.type, *amax, visit);
  } else if (const auto* cast = std::get_if<Fp8Cast>(&task)) {
    with_typed_kernel<Fp8CastKernel>(cast->input.type, *cast, visit);
  } else if (const auto* scale = std::get_if<Fp8Scale>(&task)) {
    visit(Fp8ScaleKernel{*scale});
  } else {
    visit(DecideStepKernel{std::get<DecideStep>(task)});
  }
}

}  // namespace deepshard::kernels::gpu
