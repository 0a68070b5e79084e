#pragma once

#include <deepshard/common/error.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <tuple>
#include <vector>

// These helpers give every kind of layer the same signature. They are not for direct use.
namespace deepshard::pipeline {

using Values = std::vector<at::Tensor>;
/// Calls a layer. The module is null for a layer that is a function.
using Call = std::function<Values(torch::nn::Module*, const Values&)>;

inline constexpr size_t kMostArguments = 8;

template <class Result>
void flatten_into(Values& values, const Result& result) {
  if constexpr (std::is_convertible_v<Result, at::Tensor>) {
    values.push_back(result);
  } else if constexpr (std::ranges::range<Result>) {
    for (const auto& part : result) flatten_into(values, part);
  } else {
    std::apply([&](const auto&... parts) { (flatten_into(values, parts), ...); }, result);
  }
}

template <size_t>
using TensorArgument = const at::Tensor&;

/// Passes the tensors one by one if `function` takes that many, and otherwise as a vector.
template <size_t... Index, class Function, class... First>
Values call_unpacked(Function& function, const Values& values, First&... first) {
  constexpr size_t kCount = sizeof...(Index);
  Values results;
  if constexpr (std::is_invocable_v<Function&, First&..., TensorArgument<Index>...>) {
    if (values.size() == kCount) {
      flatten_into(results, function(first..., values[Index]...));
      return results;
    }
  }
  if constexpr (kCount < kMostArguments) {
    return call_unpacked<Index..., kCount>(function, values, first...);
  } else if constexpr (std::is_invocable_v<Function&, First&..., const Values&>) {
    flatten_into(results, function(first..., values));
    return results;
  } else {
    throw Error("it cannot be called with the " + std::to_string(values.size()) +
                " tensors that reach it, with popped ones and targets, and without stashed ones");
  }
}

struct Forward {
  template <class Module, class... Args>
  auto operator()(Module& module, const Args&... args) const -> decltype(module.forward(args...)) {
    return module.forward(args...);
  }
};

template <class Module, class Function>
Call call_on(Function function) {
  return [function](torch::nn::Module* module, const Values& values) mutable {
    return call_unpacked<>(function, values, dynamic_cast<Module&>(*module));
  };
}

template <class Function>
Call call_alone(Function function) {
  if constexpr (std::is_base_of_v<torch::detail::ModuleHolderIndicator, Function>) {
    if (!function->parameters().empty())
      throw Error("a module with parameters must be a layer; pass add a function that makes it");
    return [function](torch::nn::Module*, const Values& values) mutable {
      const Forward forward;
      return call_unpacked<>(forward, values, *function);
    };
  } else {
    return [function](torch::nn::Module*, const Values& values) mutable {
      return call_unpacked<>(function, values);
    };
  }
}

template <class Handle>
std::shared_ptr<torch::nn::Module> shared_module(const Handle& handle) {
  if constexpr (requires { handle.ptr(); }) {
    return handle.ptr();
  } else {
    return handle;
  }
}

}  // namespace deepshard::pipeline
