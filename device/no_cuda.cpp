#include <deepshard/device/accelerator.h>

namespace deepshard::device {

const Accelerator* built_in_accelerator() { return nullptr; }

}  // namespace deepshard::device
