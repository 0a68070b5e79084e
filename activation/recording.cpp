#include <deepshard/activation/recording.h>

namespace deepshard::activation {

Recording::Recording(Region& region, bool selective, std::shared_ptr<void> owner)
    : recorder_(region.tape(), region.arguments()),
      saving_([this, &region, kept = std::move(owner)](const at::Tensor& tensor) {
        recorder_.note_saved(tensor);
        return region.save(tensor, kept);
      }),
      products_(
          !selective
              ? device::ProductScope::Supply()
              : [&region](
                    device::ComputeProduct compute) { return region.keep_product(compute()); }),
      watching_(recorder_) {}

}  // namespace deepshard::activation
