#include <ATen/ExpandUtils.h>
#include <ATen/core/function_schema.h>
#include <ATen/ops/_unsafe_view.h>
#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::precision {
namespace {

struct LinearCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias{};
  bool transposed = false;
};

std::optional<LinearCall> as_linear(torch_ext::Operator op, std::span<const c10::IValue> values) {
  if (!op->overload_name().empty()) return std::nullopt;
  const std::string& name = op->name();
  const auto tensor = [&](size_t i) {
    return values[i].isTensor() ? values[i].toTensor() : at::Tensor();
  };
  if (name == "aten::linear") return LinearCall{tensor(0), tensor(1), tensor(2), true};
  if (name == "aten::matmul" || (name == "aten::mm" && tensor(0).dim() == 2))
    return LinearCall{tensor(0), tensor(1)};
  if (name == "aten::addmm" && tensor(1).dim() == 2 && values[3].toScalar().equal(1) &&
      values[4].toScalar().equal(1))
    return LinearCall{tensor(1), tensor(2), tensor(0)};
  return std::nullopt;
}

}  // namespace

const LinearOverride* LinearOverride::current() {
  return dynamic_cast<const LinearOverride*>(torch_ext::current_linear_mode());
}

bool LinearOverride::is_overridden(const at::Tensor& tensor) {
  const LinearOverride* mode = current();
  return mode != nullptr && mode->covers(tensor);
}

void LinearOverride::dispatch(torch_ext::OperatorCall& call) {
  at::Tensor result = compute(call);
  if (!result.defined()) return call.run();
  call.set_result(std::move(result));
}

at::Tensor LinearOverride::compute(const torch_ext::OperatorCall& linear) const {
  const std::optional<LinearCall> call = as_linear(linear.op(), linear.values());
  if (!call) return {};
  const auto& [input, weight, bias, transposed] = *call;
  if (weight.dim() != 2 || !covers(weight) || covers(input) ||
      !torch_ext::has_plain_storage(input) || input.dim() == 0)
    return {};
  const at::Tensor matrix = transposed ? weight.t() : weight;
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = matrix.size(1);
  // Shapes that do not fit are left to LibTorch, which has the error messages for them.
  if (input.numel() == 0 || matrix.numel() == 0 || input.size(-1) != matrix.size(0) ||
      (bias.defined() && !at::is_expandable_to(bias.sizes(), sizes)))
    return {};
  // A matrix, such as LoRA's term, is added before the product is rounded, as `addmm` adds it.
  const bool is_matrix = bias.defined() && bias.dim() == 2 && input.dim() == 2;
  at::Tensor result =
      multiply(input.reshape({-1, input.size(-1)}), matrix, is_matrix ? bias : at::Tensor());
  if (!result.defined()) return {};
  result = at::_unsafe_view(result, sizes);
  return bias.defined() && !is_matrix ? result.add_(bias) : result;
}

}  // namespace deepshard::precision
