#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/nccl.h>

#include <optional>
#include <span>

namespace deepshard::kernels::gpu {
struct Task;
}

namespace deepshard::device {

/// All that deepshard needs of a kind of accelerator, beyond what LibTorch offers for any device.
class Accelerator {
 public:
  struct DeviceInfo {
    std::string name;
    std::string identity;  ///< the same in every process that sees it, under whatever index
    int64_t bytes;
  };

  /// The memory that a kernel touches.
  struct Footprint {
    std::vector<at::Tensor> read;
    std::vector<at::Tensor> written;
  };

  virtual ~Accelerator() = default;

  virtual c10::DeviceType type() const = 0;
  /// The versions of its libraries.
  virtual std::string version() const = 0;
  /// How many this process can use.
  virtual int count() const = 0;
  virtual DeviceInfo card(c10::DeviceIndex index) const = 0;
  /// The most that this process's tensors have taken there.
  virtual int64_t peak_bytes(c10::DeviceIndex index) const = 0;
  /// Likewise, since the last call.
  virtual int64_t take_peak_bytes(c10::DeviceIndex index) const = 0;
  /// How often its allocator has had to free its cache, and wait for that.
  virtual int64_t allocator_retries(c10::DeviceIndex index) const = 0;
  /// Whether it multiplies 8-bit floats.
  virtual bool has_fp8(c10::DeviceIndex index) const = 0;
  /// On this thread's current device, which is the stream's.
  virtual void launch(const kernels::gpu::Task& task, int64_t blocks, const Footprint& footprint,
                      c10::Stream stream) const = 0;
  virtual Nccl& nccl() const = 0;
};

/// CUDA's if this is a CUDA build, and else null. Defined in cuda/backend.cpp or no_cuda.cpp.
const Accelerator* built_in_accelerator();

/// That one, unless another has been installed in its place.
const Accelerator* accelerator();
void install_accelerator(const Accelerator& other);
/// Null unless `where` is of its type.
const Accelerator* accelerator_of(c10::Device where);

}  // namespace deepshard::device
