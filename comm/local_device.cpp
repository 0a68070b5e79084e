#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/local_device.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/streams.h>

namespace deepshard {

namespace {

c10::Device device_of_local_rank(std::optional<int64_t> rank, DeviceChoice choice) {
  if (choice == DeviceChoice::cpu) return c10::kCPU;
  const device::Accelerator* accelerator = device::accelerator();
  const int count = accelerator == nullptr ? 0 : accelerator->count();
  if (count == 0 && choice == DeviceChoice::automatic) return c10::kCPU;
  if (accelerator == nullptr)
    fail("this build has no CUDA; build with DEEPSHARD_ROUTE=cuda ./run build, or use the CPU");
  if (count == 0)
    fail("CUDA sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU");
  if (!rank && count > 1)
    fail(
        "the launcher gives no local rank, so all ranks would take the first GPU; call "
        "local_device(Group::world())");
  const c10::Device chosen(accelerator->type(),
                           static_cast<c10::DeviceIndex>(rank.value_or(0) % count));
  device::make_current(chosen);
  return chosen;
}

}  // namespace

c10::Device local_device(DeviceChoice choice) {
  const std::optional<comm::Launch> launch = comm::detect_launch();
  const bool alone = launch ? launch->size <= 1 : std::getenv("PMIX_RANK") == nullptr;
  const std::optional<int64_t> rank = comm::local_rank();
  return device_of_local_rank(alone ? rank.value_or(0) : rank, choice);
}

c10::Device local_device(const Group& world, DeviceChoice choice) {
  const int64_t rank = comm::local_rank(world);
  c10::Device chosen = c10::kCPU;
  comm::fail_together(world, [&] { chosen = device_of_local_rank(rank, choice); });
  return chosen;
}

}  // namespace deepshard
