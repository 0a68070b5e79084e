#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <torch/nn/module.h>

#include <concepts>
#include <functional>
#include <ranges>
#include <tuple>

// These helpers find the tensors and modules among the arguments of a checkpointed region. They are
// not for direct use.
namespace deepshard::activation {

template <class T>
concept OptionalLike = requires(T value) {
  value.has_value();
  *value;
};

template <class T>
concept ModuleHandle = !OptionalLike<T> && requires(T handle) {
  { &*handle } -> std::convertible_to<const torch::nn::Module*>;
};

/// Matches a type-erased module, such as torch::nn::AnyModule.
template <class T>
concept ErasedModule = !ModuleHandle<T> && requires(T any) {
  { any.ptr() } -> std::same_as<std::shared_ptr<torch::nn::Module>>;
};

template <class T>
concept Data = std::is_same_v<T, at::Tensor> || std::ranges::range<T>;

/// Whether T refers to the caller's data, rather than holding it.
template <class T>
inline constexpr bool kIsBorrowed = std::ranges::borrowed_range<T> || std::ranges::view<T>;
template <class T>
inline constexpr bool kIsBorrowed<c10::ArrayRef<T>> = true;
template <class T>
inline constexpr bool kIsBorrowed<std::reference_wrapper<T>> = Data<std::remove_cv_t<T>>;
template <class T>
inline constexpr bool kIsBorrowed<T*> = Data<std::remove_cv_t<T>>;

template <class T>
inline constexpr bool kIsBorrowed<std::shared_ptr<T>> =
    kIsBorrowed<T*> && !std::is_base_of_v<torch::nn::Module, T>;
template <class T>
inline constexpr bool kIsBorrowed<c10::List<T>> = true;
template <class Key, class Value>
inline constexpr bool kIsBorrowed<c10::Dict<Key, Value>> = true;

template <class Handle>
torch::nn::Module* module_of(const Handle& handle) {
  if constexpr (requires { handle.is_empty(); }) {
    if (handle.is_empty()) return nullptr;
  } else if (!handle) {
    return nullptr;
  }
  if constexpr (ErasedModule<Handle>) {
    return handle.ptr().get();
  } else {
    // A recomputation changes the module's train/eval mode, and restores it afterwards.
    const torch::nn::Module* module = &*handle;
    return const_cast<torch::nn::Module*>(module);
  }
}

/// Calls `on_tensor` and `on_module` for each tensor and module in `value`. Tensors that it cannot
/// reach, as in a struct, are still handled correctly: they count as outside tensors (see OpTrace).
template <class T, class OnTensor, class OnModule>
void visit_arguments(T& value, const OnTensor& on_tensor, const OnModule& on_module) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<T, at::Tensor>) {
    on_tensor(value);
  } else if constexpr (ModuleHandle<Plain> || ErasedModule<Plain>) {
    if (torch::nn::Module* module = module_of(value)) on_module(module);
  } else if constexpr (kIsBorrowed<Plain>) {
    static_assert(!kIsBorrowed<Plain>,
                  "checkpoint keeps its arguments until backward, which a view or a reference may "
                  "not survive unchanged. Pass the tensor, vector or string itself.");
  } else if constexpr (OptionalLike<Plain>) {
    if (value.has_value()) visit_arguments(*value, on_tensor, on_module);
  } else if constexpr (std::ranges::range<T>) {
    using Element = std::ranges::range_value_t<T>;
    if constexpr (std::is_lvalue_reference_v<std::ranges::range_reference_t<T>> &&
                  !std::is_arithmetic_v<Element> && !std::is_same_v<Element, Plain>) {
      for (auto& element : value) visit_arguments(element, on_tensor, on_module);
    }
  } else if constexpr (requires {
                         sizeof(std::tuple_size<Plain>);
                         std::get<0>(value);
                       }) {
    std::apply([&](auto&... elements) { (visit_arguments(elements, on_tensor, on_module), ...); },
               value);
  }
}

}  // namespace deepshard::activation
