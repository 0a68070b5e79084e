#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <deepshard/device/nccl.h>
#include <deepshard/tests/sim/timeline.h>
#include <torch/library.h>

namespace deepshard::testing::sim {

c10::Allocator* device_allocator();

/// The CPU generator that does the drawing for one of the device's.
at::Generator host_generator(const at::Generator& generator);

Access access_to(const at::Tensor& tensor, bool write);

void install_kernels();
void install_attention(torch::Library& library);
void install_accelerator(bool shared);

/// A stand-in for NCCL, which reports any breach of its rules as a fault.
device::Nccl& nccl_double();
/// This process's GPU.
const std::string& gpu_identity();

}  // namespace deepshard::testing::sim
