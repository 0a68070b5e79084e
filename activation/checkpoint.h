#pragma once

#include <deepshard/activation/arguments.h>
#include <deepshard/activation/checkpoint_forward.h>

#include <tuple>
#include <type_traits>
#include <utility>

namespace deepshard {

/// Wraps a callable with captures so that `checkpoint` accepts it. The callable runs again during
/// backward, so the caller promises that what it captures is still alive by then. Captured tensors
/// are checked like any others, but are never partitioned or offloaded.
template <class Callable>
struct UncheckedCaptures {
  Callable callable;

  template <class... Args>
  auto operator()(Args&&... args) {
    return callable(std::forward<Args>(args)...);
  }
};

template <class Callable>
UncheckedCaptures<Callable> unchecked_captures(Callable callable) {
  return {std::move(callable)};
}

namespace activation {

template <class T>
inline constexpr bool kIsUnchecked = false;
template <class Callable>
inline constexpr bool kIsUnchecked<UncheckedCaptures<Callable>> = true;

template <class T>
concept SafeToRepeat =
    ModuleHandle<T> || std::is_function_v<std::remove_pointer_t<T>> ||
    std::is_member_function_pointer_v<T> || std::is_empty_v<T> || kIsUnchecked<T>;

/// Calls `callable` on copies of the arguments, so that neither the forward pass nor the
/// recomputation can change what the other sees.
template <class Callable, class... Args>
// NOLINTNEXTLINE(performance-unnecessary-value-param)
auto call_with_copies(Callable callable, Args... args) {
  if constexpr (ModuleHandle<Callable>) {
    return callable->forward(std::move(args)...);
  } else {
    return std::invoke(callable, std::move(args)...);
  }
}

template <class Callable, class... Args>
CheckpointedCall extract_call(const Callable& callable, const Args&... args) {
  CheckpointedCall call{.callable = &typeid(Callable), .has_captures = kIsUnchecked<Callable>};
  std::tuple<Callable, Args...> skeleton(callable, args...);
  visit_arguments(
      skeleton, [&](at::Tensor& slot) { call.tensors.push_back(std::exchange(slot, {})); },
      [&](torch::nn::Module* module) { call.modules.push_back(module); });
  call.recompute = [skeleton = std::move(skeleton)](std::span<const at::Tensor> tensors) {
    std::tuple<Callable, Args...> filled = skeleton;
    auto next = tensors.begin();
    visit_arguments(filled, [&](at::Tensor& slot) { slot = *next++; }, [](torch::nn::Module*) {});
    std::apply(call_with_copies<Callable, Args...>, std::move(filled));
  };
  return call;
}

}  // namespace activation

/// Applies activation checkpointing: returns `callable(args...)`, but keeps only the arguments for
/// backward. The activations that the call's operators save are dropped, and recomputed when
/// backward first needs them. Gradients, buffers and later random draws equal those of a direct
/// call, bit for bit, or backward throws Error.
///
/// `callable` is a module (a holder or a pointer), a function, a member function followed by its
/// object, or a lambda without captures.
template <class Callable, class... Args>
auto checkpoint(const CheckpointOptions& options, Callable callable, Args... args) {
  static_assert(activation::SafeToRepeat<Callable>,
                "checkpoint runs its callable again during backward, when captured variables may "
                "have changed or died. Pass them as arguments instead, or wrap the callable in "
                "deepshard::unchecked_captures(...).");
  const auto call = [&] {
    return activation::call_with_copies(std::move(callable), std::move(args)...);
  };
  if (!activation::should_recompute()) return call();
  activation::CheckpointForward pass(options, activation::extract_call(callable, args...));
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
    pass.finish();
  } else {
    auto result = call();
    pass.finish();
    return result;
  }
}

template <class Callable, class... Args>
  requires(!std::is_same_v<Callable, CheckpointOptions>)
auto checkpoint(Callable callable, Args... args) {
  return deepshard::checkpoint(CheckpointOptions{}, std::move(callable), std::move(args)...);
}

}  // namespace deepshard
