#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/device/cpu/matrix_products.h>
#include <deepshard/device/products.h>
#include <torch/library.h>

namespace deepshard::device {
namespace {

thread_local ProductScope::Supply active_supply;

template <class Op, class Signature = typename Op::schema>
struct Supplied;

template <class Op, class... Args>
struct Supplied<Op, at::Tensor(Args...)> {
  static at::Tensor kernel(c10::DispatchKeySet keys, Args... args) {
    return supply_product([&] { return Op::redispatch(cpu::below(keys), args...); });
  }
};

void install_products() {
  cpu::install_matrix_products();  // mm and addmm
  [[maybe_unused]] static const torch::Library* const installed = [] {
    torch::Library* library = &cpu::new_library_below_autograd();
    library->impl("bmm", TORCH_FN(Supplied<at::_ops::bmm>::kernel));
    library->impl("baddbmm", TORCH_FN(Supplied<at::_ops::baddbmm>::kernel));
    library->impl("convolution", TORCH_FN(Supplied<at::_ops::convolution>::kernel));
    return library;
  }();
}

}  // namespace

ProductScope::ProductScope(Supply supply) {
  if (supply) install_products();
  outer_ = std::exchange(active_supply, std::move(supply));
}

ProductScope::~ProductScope() { active_supply = std::move(outer_); }

at::Tensor supply_product(ComputeProduct compute) {
  if (!active_supply) return compute();
  // A convolution may be made of matrix products.
  ProductScope::Supply supply = std::exchange(active_supply, nullptr);
  const auto restore = c10::make_scope_exit([&] { active_supply = std::move(supply); });
  return supply(compute);
}

}  // namespace deepshard::device
