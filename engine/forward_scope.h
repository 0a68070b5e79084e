#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/api.h>

#include <optional>
#include <type_traits>
#include <vector>

// These are the parts of Engine::forward that its template needs. Do not use them directly.
namespace deepshard::engine {

class ForwardPass;
class Passes;

/// Holds a ForwardPass for one scope. Ending the pass may throw.
class DEEPSHARD_API ForwardScope {
 public:
  explicit ForwardScope(Passes& passes);
  ~ForwardScope() noexcept(false);
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;

  void note(const std::exception& fault) const;

 private:
  std::unique_ptr<ForwardPass> pass_;
};

DEEPSHARD_API at::Tensor place_tensor(at::Device to, const at::Tensor& tensor);

/// Moves a tensor, or an optional or vector of tensors, to the device. Any other argument passes
/// through.
template <class Argument>
decltype(auto) place(at::Device to, Argument&& argument) {
  using Value = std::remove_cvref_t<Argument>;
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    return place_tensor(to, argument);
  } else if constexpr (std::is_same_v<Value, std::optional<at::Tensor>>) {
    return argument ? Value(place(to, *argument)) : Value();
  } else if constexpr (std::is_same_v<Value, std::vector<at::Tensor>>) {
    Value placed;
    for (const at::Tensor& tensor : argument) placed.push_back(place(to, tensor));
    return placed;
  } else {
    return std::forward<Argument>(argument);
  }
}

}  // namespace deepshard::engine
