#pragma once

#include <deepshard/torch_ext/backend_kernels.h>

// `verify` compares the engine with a reference pass on LibTorch's kernels. A difference in the
// last bit would not stay small: it moves activations across a ReLU's kink, and in bf16 it grows
// until the two passes round independently. So the reference's forward pass runs both kernels of
// each operator, and goes on with the engine's values if they agree. Its backward pass is
// LibTorch's.
namespace deepshard::torch_ext {

/// While it lives, this thread runs the reference pass of an engine with these options.
class ReferencePassGuard {
 public:
  explicit ReferencePassGuard(const CpuOptions& engine);
  ~ReferencePassGuard();
  ReferencePassGuard(const ReferencePassGuard&) = delete;
  ReferencePassGuard& operator=(const ReferencePassGuard&) = delete;

 private:
  CpuOptions engine_;
  const CpuOptions* outer_;
};

bool in_reference_forward();

/// Calls `ours` with the engine's options, and then `libtorchs`, from the same random state.
/// Returns the second result, with the values of the first if the two agree. The first may be
/// undefined.
at::Tensor cross_check(c10::function_ref<at::Tensor()> ours,
                       c10::function_ref<at::Tensor()> libtorchs, at::Device where = at::kCPU);

/// Calls a layer that chooses its kernels by the CPU options, and cross-checks it in a reference
/// pass.
inline at::Tensor cross_checked(const at::Tensor& input, c10::function_ref<at::Tensor()> layer) {
  return in_reference_forward() && are_ordinary({input}) ? cross_check(layer, layer, input.device())
                                                         : layer();
}

namespace backend {

template <class Op, auto Ours, class Schema = typename Op::schema>
struct CrossChecked;

template <class Op, auto Ours, class Result, class... Args>
struct CrossChecked<Op, Ours, Result(Args...)> {
  static at::Tensor first_of(const Result& result) {
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return result;
    } else {
      return std::get<0>(result);
    }
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the operator's schema fixes the types
  static std::optional<Result> call(Args... args) {
    if (!in_reference_forward()) return Ours(args...);
    Result result;
    cross_check(
        [&] {
          const std::optional<Result> ours = Ours(args...);
          return ours ? first_of(*ours) : at::Tensor();
        },
        [&] {
          result = Op::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), args...);
          return first_of(result);
        });
    return result;
  }
};

}  // namespace backend

/// This is `override_on_cpu` for an operator of the forward pass that edits none of its arguments.
template <class Op, auto Kernel>
void override_forward_on_cpu() {
  override_on_cpu<Op>(backend::CrossChecked<Op, Kernel>::call);
}

}  // namespace deepshard::torch_ext
