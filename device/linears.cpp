#include <ATen/ExpandUtils.h>
#include <ATen/core/function_schema.h>
#include <ATen/ops/_unsafe_view.h>
#include <deepshard/device/geometry.h>
#include <deepshard/device/linears.h>
#include <deepshard/device/saved_tensor_hooks.h>

namespace deepshard::device {
namespace {

thread_local const LinearScope* innermost_linear_scope = nullptr;

struct LinearCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias{};
  bool transposed = false;
};

std::optional<LinearCall> as_linear(Operator op, c10::ArrayRef<c10::IValue> values) {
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

LinearScope::LinearScope(std::shared_ptr<const LinearSubstitute> substitute)
    : substitute_(std::move(substitute)),
      backward_id_(BackwardState::current().id),
      outer_(std::exchange(innermost_linear_scope, this)) {
  if (substitute_) mode_guard_.emplace();
}

LinearScope::~LinearScope() { innermost_linear_scope = outer_; }

std::shared_ptr<const LinearSubstitute> LinearScope::current() {
  const LinearScope* scope = innermost_linear_scope;
  if (scope == nullptr || !scope->substitute_ || scope->backward_id_ != BackwardState::current().id)
    return nullptr;
  return scope->substitute_;
}

bool LinearScope::covers(const at::Tensor& tensor) {
  const auto substitute = current();
  return substitute && substitute->covers(tensor);
}

at::Tensor substitute_linear(Operator op, c10::ArrayRef<c10::IValue> arguments) {
  const auto substitute = LinearScope::current();
  const std::optional<LinearCall> call = substitute ? as_linear(op, arguments) : std::nullopt;
  if (!call) return {};
  const auto& [input, weight, bias, transposed] = *call;
  if (weight.dim() != 2 || !substitute->covers(weight) || substitute->covers(input) ||
      !has_plain_storage(input) || input.dim() == 0)
    return {};
  const at::Tensor matrix = transposed ? weight.t() : weight;
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = matrix.size(1);
  // LibTorch has the messages for shapes that do not fit.
  if (input.numel() == 0 || matrix.numel() == 0 || input.size(-1) != matrix.size(0) ||
      (bias.defined() && !at::is_expandable_to(bias.sizes(), sizes)))
    return {};
  at::Tensor result = substitute->multiply(input.reshape({-1, input.size(-1)}), matrix);
  if (!result.defined()) return {};
  result = at::_unsafe_view(result, sizes);
  return bias.defined() ? result.add_(bias) : result;
}

}  // namespace deepshard::device
