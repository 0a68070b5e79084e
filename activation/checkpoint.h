#pragma once

#include <deepshard/activation/region.h>

#include <tuple>
#include <type_traits>
#include <utility>

namespace deepshard {

/// Admits a callable with captures to `checkpoint`. It runs again during backward, so the caller
/// promises that what it captures is still alive and unchanged by then, and that it has no side
/// effects. Nothing checks this.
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

/// Takes copies, so that neither pass can change what the other sees.
template <class Callable, class... Args>
auto call_with_copies(Callable callable, Args... args) {
  if constexpr (ModuleHandle<Callable>) {
    return callable->forward(std::move(args)...);
  } else {
    return std::invoke(callable, std::move(args)...);
  }
}

}  // namespace activation

/// Returns `callable(args...)`, but keeps only the arguments for backward. What the call's
/// operators save is dropped, and recomputed when backward first needs it, with the same random
/// draws. Gradients equal those of a direct call, bit for bit.
///
/// `callable` is a module (a holder or a pointer), a function, a member function followed by its
/// object, or a lambda without captures. Pass every module that it uses as an argument.
template <class Callable, class... Args>
auto checkpoint(Callable callable, Args... args) {
  static_assert(activation::SafeToRepeat<Callable>,
                "checkpoint runs its callable again during backward, when captured variables may "
                "have changed or died. Pass them as arguments instead, or wrap the callable in "
                "deepshard::unchecked_captures(...).");
  activation::RegionInputs inputs;
  inputs.add(callable);
  (inputs.add(args), ...);
  const auto call = [callable, args...] { return activation::call_with_copies(callable, args...); };
  activation::FirstPass pass(std::move(inputs), [call] { call(); });
  auto result = call();
  pass.finish();
  return result;
}

}  // namespace deepshard
