#include <deepshard/activation/recompute/forward_guard.h>
#include <deepshard/torch_ext/self_test.h>

namespace deepshard::activation {

ForwardGuard::ForwardGuard(CheckpointedRegion& region, bool selective, std::shared_ptr<void> owner)
    : tracer_(region.trace(), region.arguments()),
      saving_([this, &region, kept = std::move(owner)](const at::Tensor& tensor) {
        tracer_.note_saved(tensor);
        return region.save(tensor, kept);
      }),
      matmuls_(torch_ext::DispatchLevel::matmul, selective ? &region.saved_matmuls() : nullptr),
      head_([&](torch_ext::ExecutionContext& context) {
        context.pass.head_mode = &region.saved_head();
      }),
      mode_guard_(tracer_) {
  using torch_ext::Hook;
  torch_ext::self_test({Hook::execution_context, Hook::dispatch_modes, Hook::saved_tensor_hooks,
                        Hook::version_counters});
  if (selective) torch_ext::self_test({Hook::backend_kernels});
}

}  // namespace deepshard::activation
