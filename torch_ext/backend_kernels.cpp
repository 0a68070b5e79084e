#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/mm_ops.h>
#include <deepshard/torch_ext/backend_kernels.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::torch_ext {
namespace {

template <class... Ops>
void mark_as_matmuls() {
  ((backend::Kernel<Ops>::is_matmul = true, backend::Kernel<Ops>::install()), ...);
}

}  // namespace

void intercept_matmuls() {
  mark_as_matmuls<at::_ops::mm, at::_ops::addmm, at::_ops::bmm, at::_ops::baddbmm,
                  at::_ops::convolution, at::_ops::_scaled_dot_product_flash_attention_for_cpu>();
}

bool are_ordinary(at::TensorList tensors) {
  return !at::areAnyTensorSubclassLike(tensors) &&
         std::ranges::none_of(tensors, [](const at::Tensor& t) { return t._fw_grad(0).defined(); });
}

void backend::register_kernel(const char* name, const char* overload, torch::CppFunction kernel,
                              c10::DispatchKey key) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // It is never destroyed, because another thread may be inside a kernel.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library->impl(c10::toString(c10::OperatorName(name, overload)).c_str(),
                torch::dispatch(key, std::move(kernel)));
}

void backend::call_matmul_mode(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  DispatchMode* const mode = current_pass().matmul_mode;
  // A convolution may be made of matmuls, which the mode must not see again.
  const ContextGuard inner([](ExecutionContext& context) { context.pass.matmul_mode = nullptr; });
  const auto redispatch = [&] { handle.redispatchBoxed(keys, &stack); };
  OperatorCall(handle, stack, {&mode, 1}, redispatch).run();
}

}  // namespace deepshard::torch_ext
