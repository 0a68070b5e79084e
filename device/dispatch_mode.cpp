#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <deepshard/device/dispatch_mode.h>
#include <deepshard/device/linears.h>
#include <torch/library.h>

#include <atomic>
#include <bit>
#include <set>

namespace deepshard::device {
namespace {

// The one key above autograd that LibTorch leaves to its users.
constexpr c10::DispatchKey kWatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local std::vector<DispatchMode*> watchers;  // the outermost first

std::atomic<DispatchMode*> first_watcher = nullptr;

uint64_t mix_value(uint64_t digest, const c10::IValue& value) {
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
    if (value.toTensor().defined()) visit(value.toTensor());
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

class BoxedCall final : public OperatorCall {
 public:
  BoxedCall(const c10::OperatorHandle& handle, torch::jit::Stack& stack)
      : handle_(handle),
        stack_(stack),
        first_(stack.size() - handle.schema().arguments().size()),
        chain_(std::exchange(watchers, {})) {}
  ~BoxedCall() override { watchers = std::move(chain_); }
  BoxedCall(const BoxedCall&) = delete;
  BoxedCall& operator=(const BoxedCall&) = delete;

  Operator op() const override { return &handle_.schema(); }

  uint64_t digest() const override {
    uint64_t digest = 0;
    for (const c10::IValue& value : values()) digest = mix_value(digest, value);
    return digest;
  }

  std::optional<double> number(std::string_view name) const override {
    const std::optional<int> index = handle_.schema().argumentIndexWithName(name);
    if (!index || !(values()[*index].isDouble() || values()[*index].isBool())) return std::nullopt;
    return values()[*index].toScalar().toDouble();
  }

  std::optional<at::Generator> generator() const override {
    if (!handle_.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
    std::optional<at::Device> device;
    for (const c10::IValue& value : values()) {
      if (value.isGenerator() && value.toGenerator().defined()) return value.toGenerator();
      if (value.isDevice()) device = value.toDevice();
      if (!device && value.isTensor() && value.toTensor().defined()) {
        device = value.toTensor().device();
      }
    }
    if (device && device->is_meta()) return std::nullopt;
    return at::globalContext().defaultGenerator(device.value_or(at::kCPU));
  }

  void for_each_input(c10::function_ref<void(at::Tensor&, bool)> visit) override {
    const auto& arguments = handle_.schema().arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      visit_tensors(values()[i], [&](at::Tensor& t) { visit(t, is_written(arguments[i])); });
    }
  }

  void run() override {
    if (first_in_line_ != nullptr) {
      std::exchange(first_in_line_, nullptr)->dispatch(*this);
    } else if (next_ < chain_.size()) {
      chain_[next_++]->dispatch(*this);
    } else if (at::Tensor result = substitute_linear(op(), c10::ArrayRef(stack_).slice(first_));
               result.defined()) {
      stack_.resize(first_);
      stack_.emplace_back(std::move(result));
    } else {
      handle_.callBoxed(stack_);
    }
  }

  void for_each_result(c10::function_ref<void(const at::Tensor&)> visit) override {
    for (c10::IValue& value : values()) visit_tensors(value, [&](at::Tensor& t) { visit(t); });
  }

 private:
  /// The arguments, and after the run the results.
  std::span<c10::IValue> values() const { return std::span(stack_).subspan(first_); }

  const c10::OperatorHandle& handle_;
  torch::jit::Stack& stack_;
  size_t first_;
  std::vector<DispatchMode*> chain_;
  DispatchMode* first_in_line_ = first_watcher;
  size_t next_ = 0;
};

void watch_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_operators(kWatchKey);
  BoxedCall(handle, *stack).run();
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
      "aten::new_zeros",  "aten::new_ones",  "aten::_has_compatible_shallow_copy_type"};
  return names.contains(name_of(op));
}

bool is_recurrent(Operator op) {
  const std::string& name = name_of(op);
  return name.starts_with("aten::lstm") || name.starts_with("aten::gru") ||
         name.starts_with("aten::rnn_");
}

void set_first_watcher(DispatchMode& watcher) { first_watcher = &watcher; }

FirstWatcherScope::FirstWatcherScope()
    : included_before_(c10::impl::tls_is_dispatch_key_included(kWatchKey)),
      excluded_before_(c10::impl::tls_is_dispatch_key_excluded(kWatchKey)) {
  // Never removed: another thread may be inside it.
  [[maybe_unused]] static const torch::Library* const installed = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kWatchKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&watch_operator>());
    return library;
  }();

  c10::impl::tls_set_dispatch_key_included(kWatchKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kWatchKey, false);
}

FirstWatcherScope::~FirstWatcherScope() {
  c10::impl::tls_set_dispatch_key_included(kWatchKey, included_before_);
  c10::impl::tls_set_dispatch_key_excluded(kWatchKey, excluded_before_);
}

DispatchModeGuard::DispatchModeGuard(DispatchMode& watcher) { watchers.push_back(&watcher); }

DispatchModeGuard::~DispatchModeGuard() { watchers.pop_back(); }

NoDispatchGuard::NoDispatchGuard() : suspended_(std::exchange(watchers, {})), keys_(kWatchKey) {}

NoDispatchGuard::~NoDispatchGuard() { watchers = std::move(suspended_); }

void declare_write(const at::Tensor& flat) {
  if (!watchers.empty()) flat.narrow(0, 0, 0).zero_();
}

}  // namespace deepshard::device
