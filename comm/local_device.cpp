#include <deepshard/comm/link.h>
#include <deepshard/comm/local_device.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/streams.h>

namespace deepshard {

c10::Device local_device(DeviceChoice choice) {
  if (choice == DeviceChoice::cpu) return c10::kCPU;
  const device::Accelerator* accelerator = device::accelerator();
  const int count = accelerator == nullptr ? 0 : accelerator->count();
  if (count == 0 && choice == DeviceChoice::automatic) return c10::kCPU;
  if (accelerator == nullptr)
    fail("this build has no CUDA; build with DEEPSHARD_ROUTE=cuda ./run build, or use the CPU");
  if (count == 0)
    fail("CUDA sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU");
  const c10::Device chosen(accelerator->type(),
                           static_cast<c10::DeviceIndex>(comm::local_rank() % count));
  device::make_current(chosen);
  return chosen;
}

}  // namespace deepshard
