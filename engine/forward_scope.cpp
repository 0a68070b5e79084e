#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/forward_scope.h>
#include <deepshard/engine/passes.h>

namespace deepshard::engine {

ForwardScope::ForwardScope(Passes& passes) : pass_(std::make_unique<ForwardPass>(passes)) {}

void ForwardScope::note(const std::exception& fault) const { pass_->note_fault(fault); }

// NOLINTNEXTLINE(bugprone-exception-escape): only while no other exception is under way
ForwardScope::~ForwardScope() noexcept(false) { pass_->finish(); }

at::Tensor place_tensor(at::Device to, const at::Tensor& tensor) {
  return tensor.defined() ? device::move_to(tensor, to, tensor.scalar_type()) : tensor;
}

}  // namespace deepshard::engine
