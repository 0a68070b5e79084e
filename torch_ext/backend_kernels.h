#pragma once

// This header registers kernels at the BackendSelect key. That is below autograd, so the graph
// stays LibTorch's own, and above LibTorch's CPU and CUDA kernels, which stay registered and take
// whatever is declined here.
#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <deepshard/torch_ext/execution_context.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <optional>

namespace deepshard::torch_ext {

/// Sends matmuls, convolutions and attention to the `matmul` level of the dispatch modes from now
/// on.
void intercept_matmuls();

namespace backend {

void register_kernel(const char* name, const char* overload, torch::CppFunction kernel,
                     c10::DispatchKey key = c10::DispatchKey::BackendSelect);
/// Replaces the arguments on the stack by the results.
void call_matmul_mode(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack);

template <class Result, class... Args>
Result call_matmul_mode(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                        const Args&... args) {
  torch::jit::Stack stack = c10::impl::boxArgs<Args...>(Args(args)...);
  call_matmul_mode(handle, keys, stack);
  return c10::impl::PopResult<Result>::call(stack);
}

template <class Op, class Schema = typename Op::schema>
struct Kernel;

/// The kernel that is registered for `Op`. It offers a call to the `matmul` dispatch mode, then to
/// the CPU override, and otherwise passes it on to LibTorch.
template <class Op, class Result, class... Args>
struct Kernel<Op, Result(Args...)> {
  using Override = std::optional<std::remove_reference_t<Result>> (*)(Args...);

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the operator's schema fixes the types
  static Result call(c10::DispatchKeySet keys, Args... args) {
    if constexpr (std::is_same_v<Result, at::Tensor> ||
                  std::is_same_v<Result, std::tuple<at::Tensor, at::Tensor>>) {
      if (is_matmul && current_pass().matmul_mode != nullptr) {
        static const c10::OperatorHandle handle =
            c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
        return call_matmul_mode<Result, Args...>(handle, keys, args...);
      }
    }
    const c10::DispatchKeySet below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                                                                 c10::DispatchKey::BackendSelect);
    const Override cpu_kernel = on_cpu;
    if (cpu_kernel != nullptr && below.highestPriorityTypeId() == c10::DispatchKey::CPU) {
      if (auto result = cpu_kernel(args...)) {
        if constexpr (std::is_reference_v<Result>) {
          return std::get<at::Tensor&>(std::tuple<Args...>(args...));  // the tensor that it wrote
        } else {
          return std::move(*result);
        }
      }
    }
    return Op::redispatch(below, args...);
  }

  static void install() {
    static std::once_flag once;
    std::call_once(once, [] {
      register_kernel(Op::name, Op::overload_name, torch::CppFunction(TORCH_FN(call)));
    });
  }

  static inline std::atomic<Override> on_cpu = nullptr;
  static inline std::atomic<bool> is_matmul = false;
};

}  // namespace backend

/// Offers an operator's calls on the CPU to `kernel` from now on. `Op` is one of `at::_ops`. The
/// kernel takes the operator's arguments, and returns nothing to leave a call to LibTorch.
template <class Op>
void override_on_cpu(typename backend::Kernel<Op>::Override kernel) {
  backend::Kernel<Op>::on_cpu = kernel;
  backend::Kernel<Op>::install();
}

/// Replaces an operator that consists of others, for CPU tensors and above autograd. `Kernel` calls
/// the operator's function in `at::native` to leave a call to LibTorch.
template <auto Kernel>
void override_composite_on_cpu(const char* name) {
  static std::once_flag once;
  std::call_once(once, [&] {
    backend::register_kernel(name, "", torch::CppFunction(TORCH_FN(Kernel)),
                             c10::DispatchKey::AutogradCPU);
  });
}

/// Whether such a kernel may read these tensors: no subclass, tracer or functional transform is
/// involved, and no forward-mode derivative.
bool are_ordinary(at::TensorList tensors);

}  // namespace deepshard::torch_ext
