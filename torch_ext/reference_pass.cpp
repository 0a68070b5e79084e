#include <c10/util/ScopeExit.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>

namespace deepshard::torch_ext {
namespace {

thread_local const CpuOptions* verified_options = nullptr;

}  // namespace

ReferencePassGuard::ReferencePassGuard(const CpuOptions& engine)
    : engine_(engine), outer_(std::exchange(verified_options, &engine_)) {}

ReferencePassGuard::~ReferencePassGuard() { verified_options = outer_; }

bool in_reference_forward() {
  return verified_options != nullptr && BackwardState::current().id < 0;
}

at::Tensor cross_check(c10::function_ref<at::Tensor()> ours,
                       c10::function_ref<at::Tensor()> libtorchs, at::Device where) {
  const at::Tensor found = [&] {
    const CpuOptions* const engine = std::exchange(verified_options, nullptr);
    const auto restore = c10::make_scope_exit([&] { verified_options = engine; });
    const ContextGuard as_engine([&](ExecutionContext& context) { context.cpu = *engine; });
    const GeneratorGuard generators(default_generators({&where, 1}));
    const at::NoGradGuard no_grad;
    return ours();
  }();
  at::Tensor result = libtorchs();
  if (!found.defined() || found.sizes() != result.sizes()) return result;
  // These are fractions of the norm, and far below what `verify` allows in the end.
  const double tolerance = result.element_size() < 4 ? 1e-2 : 1e-4;
  const at::Tensor values = result.tensor_data();  // the graph stays LibTorch's
  const at::Tensor wanted = values.to(at::kDouble);
  const auto norm = wanted.norm().item<double>();
  if (std::isfinite(norm) && wanted.sub(found).norm().item<double>() <= tolerance * norm)
    values.variable_data().copy_(found);
  return result;
}

}  // namespace deepshard::torch_ext
