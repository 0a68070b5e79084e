#pragma once

// A kernel that reads raw memory is an operator of its own, so that dispatch modes see it: ZeRO
// stage 3 must gather its parameters, and a recomputation must trace it.
#include <deepshard/torch_ext/backend_kernels.h>

namespace deepshard::torch_ext {

struct OperatorTraits {
  bool is_matmul = false;  ///< the `matmul` dispatch level sees it
  bool is_random = false;  ///< it draws from the default generator
};

namespace backend {
c10::OperatorHandle define_operator(const char* schema, bool is_random, torch::CppFunction kernel);
}

template <auto Kernel, class Signature = std::remove_pointer_t<decltype(Kernel)>>
class CustomOperator;

/// Defines an operator in the namespace `deepshard`, for all devices. It has no derivative, so an
/// autograd function must wrap it. Make one static object for each kernel.
template <auto Kernel, class Result, class... Args>
class CustomOperator<Kernel, Result(Args...)> {
 public:
  explicit CustomOperator(const char* schema, OperatorTraits traits = {})
      : handle_(
            backend::define_operator(schema, traits.is_random, torch::CppFunction(TORCH_FN(run)))
                .template typed<Result(Args...)>()) {
    if (traits.is_matmul) as_matmul = &handle_;
  }

  Result operator()(Args... args) const { return handle_.call(args...); }

 private:
  static Result run(c10::DispatchKeySet keys, Args... args) {
    if (as_matmul != nullptr && current_pass().matmul_mode != nullptr)
      return backend::call_matmul_mode<Result, Args...>(*as_matmul, keys, args...);
    return Kernel(args...);
  }

  c10::TypedOperatorHandle<Result(Args...)> handle_;
  static inline const c10::OperatorHandle* as_matmul = nullptr;
};

/// Returns the gradients of `inputs`, for a backward pass that is itself to be differentiated.
/// `plain` computes a fused operator's results from them, with LibTorch's operators. Undefined
/// gradients, and inputs that need none, are skipped.
std::vector<at::Tensor> differentiable_gradients(
    const std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>& plain,
    std::vector<at::Tensor> inputs, const std::vector<at::Tensor>& gradients);

}  // namespace deepshard::torch_ext
