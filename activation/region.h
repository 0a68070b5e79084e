#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <tuple>
#include <vector>

// The parts of `checkpoint` that are not templates. Not for direct use.
namespace deepshard::activation {

template <class T>
concept ModuleHandle = requires(T handle) {
  { &*handle } -> std::convertible_to<const torch::nn::Module*>;
} && !requires(T handle) { handle.has_value(); };

/// The tensors and modules among a region's arguments, however they are nested.
struct RegionInputs {
  std::vector<at::Tensor> tensors;
  std::vector<torch::nn::Module*> modules;

  template <class T>
  void add(const T& value) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      if (value.defined()) tensors.push_back(value);
    } else if constexpr (ModuleHandle<T>) {
      add_module(value);
    } else if constexpr (requires {
                           value.has_value();
                           *value;
                         }) {
      if (value.has_value()) add(*value);
    } else if constexpr (std::ranges::range<T>) {
      static_assert(!std::ranges::borrowed_range<T> && !std::is_same_v<T, at::TensorList> &&
                        !std::is_same_v<T, at::IntArrayRef>,
                    "checkpoint keeps its arguments until backward, which a view may not survive. "
                    "Pass a std::vector or a std::string.");
      for (const auto& element : value) add(element);
    } else if constexpr (requires { sizeof(std::tuple_size<T>); }) {
      std::apply([this](const auto&... elements) { (this->add(elements), ...); }, value);
    }
  }

 private:
  template <class Handle>
  void add_module(const Handle& handle) {
    if constexpr (requires { handle.is_empty(); }) {
      if (handle.is_empty()) return;
    } else if (!handle) {
      return;
    }
    // A replay borrows the module's mode and buffers, and puts them back.
    const torch::nn::Module* module = &*handle;
    modules.push_back(const_cast<torch::nn::Module*>(module));
  }
};

/// While one lives, autograd saves nothing on this thread; `replay` recomputes it on demand.
class FirstPass {
 public:
  FirstPass(RegionInputs inputs, std::function<void()> replay);
  ~FirstPass();
  FirstPass(const FirstPass&) = delete;
  FirstPass& operator=(const FirstPass&) = delete;

  /// Throws Error if the pass has edited what a replay would need.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// How many regions this process has recorded.
int64_t regions_recorded();

}  // namespace deepshard::activation
