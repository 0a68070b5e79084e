#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/nccl.h>

#include <optional>
#include <span>

namespace deepshard::kernels::gpu {
struct Task;
}

namespace deepshard::device {

/// The interface to a kind of accelerator. It has all that deepshard needs beyond what LibTorch
/// offers for any device.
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
  /// Returns the versions of the accelerator's libraries.
  virtual std::string version() const = 0;
  /// Returns how many devices this process can use.
  virtual int count() const = 0;
  virtual DeviceInfo device_info(c10::DeviceIndex index) const = 0;
  /// Returns the most memory that this process's tensors have ever taken on the device.
  virtual int64_t peak_bytes(c10::DeviceIndex index) const = 0;
  /// Returns the most memory that this process's tensors have taken there since the last call.
  virtual int64_t take_peak_bytes(c10::DeviceIndex index) const = 0;
  /// Returns how often the device's allocator has had to free its cache, and wait for that.
  virtual int64_t allocator_retries(c10::DeviceIndex index) const = 0;
  /// Returns the device's CUDA compute capability, such as 90 for 9.0.
  virtual int compute_capability(c10::DeviceIndex index) const = 0;
  /// Queues a kernel on `stream`, whose device must be this thread's current one.
  virtual void launch(const kernels::gpu::Task& task, int64_t blocks, const Footprint& footprint,
                      c10::Stream stream) const = 0;
  virtual Nccl& nccl() const = 0;
};

/// Returns the CUDA back end in a CUDA build, and null otherwise. It is defined in cuda/backend.cpp
/// or no_cuda.cpp.
const Accelerator* built_in_accelerator();

/// Returns the built-in accelerator, unless `install_accelerator` has replaced it.
const Accelerator* accelerator();
void install_accelerator(const Accelerator& other);
/// Returns `accelerator()` if `where` is one of its devices, and null otherwise.
const Accelerator* accelerator_of(c10::Device where);

}  // namespace deepshard::device
