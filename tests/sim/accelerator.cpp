// What deepshard asks of a device, beyond what LibTorch does.
#include <deepshard/device/accelerator.h>
#include <deepshard/tests/sim/backend.h>
#include <deepshard/tests/sim/grid.h>
#include <unistd.h>

namespace deepshard::testing::sim {
namespace {

bool shares_gpu = false;
int capability = 90;

class Simulated final : public device::Accelerator {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  std::string version() const override { return "simulated"; }
  int count() const override { return 1; }
  DeviceInfo device_info(c10::DeviceIndex /*index*/) const override {
    return {"simulated", gpu_identity(), int64_t{1} << 30};
  }
  int compute_capability(c10::DeviceIndex /*index*/) const override { return capability; }
  int64_t allocator_retries(c10::DeviceIndex /*index*/) const override { return 0; }
  int64_t peak_bytes(c10::DeviceIndex /*index*/) const override {
    return Timeline::instance().highest_usage();
  }
  int64_t take_peak_bytes(c10::DeviceIndex /*index*/) const override {
    return Timeline::instance().take_recent_peak();
  }

  void launch(const kernels::gpu::Task& task, int64_t blocks, const Footprint& footprint,
              c10::Stream /*stream*/) const override {
    std::vector<Access> accesses;
    for (const auto* tensors : {&footprint.read, &footprint.written}) {
      for (const at::Tensor& tensor : *tensors) {
        if (!tensor.defined()) continue;
        TORCH_CHECK(!tensor.is_cpu(), "a kernel was given host memory");
        accesses.push_back(access_to(tensor, tensors == &footprint.written));
      }
    }
    Timeline::instance().issue("a kernel", accesses);
    run_grid(task, blocks);
  }

  device::Nccl& nccl() const override { return nccl_double(); }
};

}  // namespace

const std::string& gpu_identity() {
  static const auto* const identity = new std::string(std::to_string(shares_gpu ? 0 : getpid()));
  return *identity;
}

void set_compute_capability(int value) { capability = value; }

void install_accelerator(bool shared) {
  shares_gpu = shared;
  static const auto* const simulated = new Simulated;
  device::install_accelerator(*simulated);
}

}  // namespace deepshard::testing::sim
