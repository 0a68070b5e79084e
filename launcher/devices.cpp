#include <deepshard/comm/local_device.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/devices.h>

namespace deepshard::launcher {

at::Device choose_device(const std::string& flag, const Group& world) {
  using enum DeviceChoice;
  const at::Device chosen = local_device(world, flag == "cpu"    ? cpu
                                                : flag == "cuda" ? cuda
                                                                 : automatic);
  const auto on_cpu =
      comm::gather_numbers(world, std::array<int64_t, 1>{chosen.is_cpu() ? 1 : 0}, "the devices");
  const auto first = [&](int64_t value) {
    return std::ranges::find(on_cpu, value) - on_cpu.begin();
  };
  if (first(0) < world.size() && first(1) < world.size()) {
    fail<comm::AllRanksError>(
        "rank {} has a GPU, but rank {} has none; give each rank one, or pass --device cpu",
        first(0), first(1));
  }
  return chosen;
}

std::string describe_device(at::Device where) {
  const device::Accelerator* accelerator = device::accelerator_of(where);
  if (accelerator == nullptr) return where.str();
  const device::Accelerator::DeviceInfo info = accelerator->device_info(where.index());
  return fmt::format("{} ({}, {})", where.str(), info.name,
                     config::in_binary_units(static_cast<double>(info.bytes)));
}

std::optional<int64_t> peak_bytes(at::Device where) {
  const device::Accelerator* accelerator = device::accelerator_of(where);
  if (accelerator == nullptr) return std::nullopt;
  return accelerator->peak_bytes(where.index());
}

int list_devices() {
  fmt::print("cpu\n");
  const device::Accelerator* accelerator = device::accelerator();
  const int count = accelerator == nullptr ? 0 : accelerator->count();
  for (int index = 0; index < count; ++index)
    fmt::print("{}\n",
               describe_device({accelerator->type(), static_cast<c10::DeviceIndex>(index)}));
  if (count == 0)
    fmt::print(stderr, "deepshard: note: {}\n",
               accelerator == nullptr ? "this build has no CUDA"
                                      : "this build has CUDA, which sees no GPU");
  return 0;
}

}  // namespace deepshard::launcher
