#include <deepshard/activation/forward_guard.h>

namespace deepshard::activation {

ForwardGuard::ForwardGuard(CheckpointedRegion& region, bool selective, std::shared_ptr<void> owner)
    : tracer_(region.trace(), region.arguments()),
      saving_([this, &region, kept = std::move(owner)](const at::Tensor& tensor) {
        tracer_.note_saved(tensor);
        return region.save(tensor, kept);
      }),
      products_(!selective
                    ? device::ProductScope::Supply()
                    : [&region](device::ComputeProduct
                                    compute) { return region.save_matmul_output(compute()); }),
      mode_guard_(tracer_) {}

}  // namespace deepshard::activation
