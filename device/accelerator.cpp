#include <deepshard/device/accelerator.h>

namespace deepshard::device {
namespace {

const Accelerator* other_accelerator = nullptr;

}  // namespace

const Accelerator* accelerator() {
  return other_accelerator != nullptr ? other_accelerator : built_in_accelerator();
}

void install_accelerator(const Accelerator& other) { other_accelerator = &other; }

const Accelerator* accelerator_of(c10::Device where) {
  const Accelerator* known = accelerator();
  return known != nullptr && known->type() == where.type() ? known : nullptr;
}

}  // namespace deepshard::device
