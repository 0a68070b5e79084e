#include <ATen/core/dispatch/Dispatcher.h>
#include <deepshard/torch_ext/backend_kernels.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_set>

namespace deepshard::torch_ext {
namespace {

// LibTorch does not support this use of its two testing keys, but no other key above autograd is
// free without Python. self_test.cpp checks that they still behave as we need.
constexpr c10::DispatchKey kModeKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKey kDtypeKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

bool modes_are_visible() {
  return c10::impl::tls_is_dispatch_key_included(kModeKey) &&
         !c10::impl::tls_is_dispatch_key_excluded(kModeKey);
}

void call_through(std::span<DispatchMode* const> modes, c10::DispatchKey key,
                  const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_operators(key);
  const auto redispatch = [&] { handle.callBoxed(stack); };
  OperatorCall(handle, stack, modes, redispatch).run();
}

void call_modes(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  c10::SmallVector<DispatchMode*, 4> modes;
  if (const auto& first = ExecutionContext::current().parameter_mode) modes.push_back(first.get());
  modes.append(current_pass().observers);
  if (DispatchMode* last = current_linear_mode()) modes.push_back(last);
  call_through(modes, kModeKey, handle, *stack);
}

void call_dtype_mode(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  DispatchMode* const mode = ExecutionContext::current().dtype_mode.get();
  call_through({&mode, mode != nullptr ? size_t{1} : 0}, kDtypeKey, handle, *stack);
}

/// Nothing is ever unregistered, because another thread may be inside a kernel.
torch::Library& new_library(const char* operators, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, operators, key, __FILE__, __LINE__);
}

void install_fallbacks() {
  static std::once_flag once;
  std::call_once(once, [] {
    new_library("_", kModeKey).fallback(torch::CppFunction::makeFromBoxedFunction<&call_modes>());
    new_library("_", kDtypeKey).fallback(torch::CppFunction::makeFallthrough());
  });
}

void set_mode(ExecutionContext& context, DispatchLevel level, std::shared_ptr<DispatchMode> mode) {
  // Observers that are hidden now must stay so when the key is enabled again.
  if (mode && level < DispatchLevel::dtype && !modes_are_visible()) context.pass.observers.clear();
  switch (level) {
    case DispatchLevel::parameters:
      context.parameter_mode = std::move(mode);
      break;
    case DispatchLevel::observe:
      if (mode) context.pass.observers.push_back(mode.get());
      break;
    case DispatchLevel::linear:
      context.linear_mode = std::move(mode);
      context.linear_backward_id = BackwardState::current().id;
      break;
    case DispatchLevel::dtype:
      context.dtype_mode = std::move(mode);
      break;
    case DispatchLevel::matmul:
      context.pass.matmul_mode = mode.get();
      break;
  }
}

}  // namespace

DispatchModeGuard::DispatchModeGuard(DispatchLevel level, const std::shared_ptr<DispatchMode>& mode)
    : context_([&](ExecutionContext& context) { set_mode(context, level, mode); }) {
  if (!mode) return;
  if (level == DispatchLevel::matmul) {
    intercept_matmuls();
    return;
  }
  install_fallbacks();
  const c10::DispatchKey key = level == DispatchLevel::dtype ? kDtypeKey : kModeKey;
  enabled_ = {key, c10::impl::tls_is_dispatch_key_included(key),
              c10::impl::tls_is_dispatch_key_excluded(key)};
  c10::impl::tls_set_dispatch_key_included(key, true);
  c10::impl::tls_set_dispatch_key_excluded(key, false);
}

DispatchModeGuard::DispatchModeGuard(DispatchLevel level, DispatchMode* mode)
    : DispatchModeGuard(level, std::shared_ptr<DispatchMode>(std::shared_ptr<void>(), mode)) {}

DispatchModeGuard::~DispatchModeGuard() {
  if (!enabled_) return;
  c10::impl::tls_set_dispatch_key_included(enabled_->key, enabled_->was_included);
  c10::impl::tls_set_dispatch_key_excluded(enabled_->key, enabled_->was_excluded);
}

NoDispatchGuard::NoDispatchGuard() : keys_(kModeKey) {}

DispatchMode* current_linear_mode() {
  const ExecutionContext& context = ExecutionContext::current();
  if (!context.linear_mode || context.linear_backward_id != BackwardState::current().id)
    return nullptr;
  return context.linear_mode.get();
}

void intercept_dtypes(c10::function_ref<bool(const c10::OperatorName&)> wanted) {
  static std::mutex mutex;
  static auto* const registered = new std::unordered_set<c10::OperatorName>;
  install_fallbacks();
  const std::scoped_lock lock(mutex);
  static torch::Library& library = new_library("aten", kDtypeKey);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!wanted(op) || !registered->insert(op).second) continue;
    library.impl(c10::toString(op).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&call_dtype_mode>());
  }
}

void declare_write(const at::Tensor& flat) {
  if (modes_are_visible() && !current_pass().observers.empty()) flat.narrow(0, 0, 0).zero_();
}

}  // namespace deepshard::torch_ext
