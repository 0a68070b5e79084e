#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <bit>
#include <set>

namespace deepshard::torch_ext {
namespace {

/// Python passes a number to most operators as a tensor, which still promotes as a number does.
bool is_wrapped_number(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

uint64_t mix_value(uint64_t digest, const c10::IValue& value) {
  if (is_wrapped_number(value)) {
    const at::Tensor& number = value.toTensor();
    const std::string_view bytes(static_cast<const char*>(number.const_data_ptr()),
                                 number.nbytes());
    return mix(mix(digest, static_cast<uint64_t>(number.scalar_type())),
               std::hash<std::string_view>{}(bytes));
  }
  if (value.isInt()) return mix(digest, value.toInt());
  if (value.isDouble()) return mix(digest, std::bit_cast<uint64_t>(value.toDouble()));
  if (value.isBool()) return mix(digest, value.toBool() ? 1 : 0);
  if (value.isTensor()) return mix(digest, value.toTensor().defined() ? 2 : 3);
  if (value.isString()) return mix(digest, std::hash<std::string>{}(value.toStringRef()));
  if (value.isDevice()) return mix(digest, std::hash<c10::Device>{}(value.toDevice()));
  if (value.isComplexDouble()) {
    return mix_value(mix_value(digest, value.toComplexDouble().real()),
                     value.toComplexDouble().imag());
  }
  if (!value.isList()) return mix(digest, value.isNone() ? 4 : 5);
  for (const c10::IValue& element : value.toListRef()) digest = mix_value(digest, element);
  return mix(digest, value.toListRef().size());
}

/// The normalisation operators update their statistics without declaring it.
bool is_written(const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  return argument.name() == "running_mean" || argument.name() == "running_var";
}

void visit_tensors(c10::IValue& value, c10::function_ref<void(at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined() && !is_wrapped_number(value)) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::List<c10::IValue> list = value.toList().copy();  // the caller may share the list
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue element = list.get(i);
      visit_tensors(element, visit);
      list.set(i, std::move(element));
    }
    value = list;
  }
}

}  // namespace

const std::string& name_of(Operator op) { return op->name(); }

bool reads_no_data(Operator op) {
  static const std::set<std::string, std::less<>> names{
      "aten::t",          "aten::transpose", "aten::permute",
      "aten::view",       "aten::view_as",   "aten::_unsafe_view",
      "aten::alias",      "aten::detach",    "aten::as_strided",
      "aten::expand",     "aten::squeeze",   "aten::unsqueeze",
      "aten::slice",      "aten::select",    "aten::split",
      "aten::chunk",      "aten::unbind",    "aten::empty_like",
      "aten::zeros_like", "aten::ones_like", "aten::new_empty",
      "aten::new_zeros",  "aten::new_ones",  "aten::_has_compatible_shallow_copy_type",
      "aten::narrow",     "aten::unflatten", "aten::split_with_sizes"};
  return names.contains(name_of(op));
}

bool is_recurrent(Operator op) {
  const std::string& name = name_of(op);
  return name.starts_with("aten::lstm") || name.starts_with("aten::gru") ||
         name.starts_with("aten::rnn_");
}

OperatorCall::OperatorCall(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                           std::span<DispatchMode* const> modes,
                           c10::function_ref<void()> redispatch)
    : handle_(handle),
      stack_(stack),
      first_(stack.size() - handle.schema().arguments().size()),
      modes_(modes),
      redispatch_(redispatch) {}

Operator OperatorCall::op() const { return &handle_.schema(); }

uint64_t OperatorCall::digest() const {
  uint64_t digest = 0;
  for (const c10::IValue& value : values()) digest = mix_value(digest, value);
  return digest;
}

std::optional<double> OperatorCall::number(std::string_view name) const {
  const std::optional<int> index = op()->argumentIndexWithName(name);
  if (!index || !(values()[*index].isDouble() || values()[*index].isBool())) return std::nullopt;
  return values()[*index].toScalar().toDouble();
}

std::optional<at::Generator> OperatorCall::generator() const {
  if (!handle_.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  std::optional<at::Device> device;
  for (const c10::IValue& value : values()) {
    if (value.isGenerator() && value.toGenerator().defined()) return value.toGenerator();
    if (value.isDevice()) device = value.toDevice();
    if (!device && value.isTensor() && value.toTensor().defined())
      device = value.toTensor().device();
  }
  if (device && device->is_meta()) return std::nullopt;
  return at::globalContext().defaultGenerator(device.value_or(at::kCPU));
}

void OperatorCall::for_each_input(c10::function_ref<void(at::Tensor&, bool)> visit) const {
  const auto& arguments = op()->arguments();
  for (size_t i = 0; i < arguments.size(); ++i)
    visit_tensors(values()[i], [&](at::Tensor& t) { visit(t, is_written(arguments[i])); });
}

void OperatorCall::for_each_result(c10::function_ref<void(const at::Tensor&)> visit) const {
  for (c10::IValue& value : values()) visit_tensors(value, [&](at::Tensor& t) { visit(t); });
}

void OperatorCall::run() {
  if (modes_.empty()) return redispatch_();
  std::exchange(modes_, modes_.subspan(1)).front()->dispatch(*this);
}

void OperatorCall::set_result(at::Tensor result) const {
  stack_.resize(first_);
  stack_.emplace_back(std::move(result));
}

void OperatorCall::set_results(std::vector<at::Tensor> results) const {
  stack_.resize(first_);
  for (at::Tensor& result : results) stack_.emplace_back(std::move(result));
}

}  // namespace deepshard::torch_ext
