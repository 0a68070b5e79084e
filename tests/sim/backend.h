#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

namespace deepshard::testing::sim {

c10::Allocator* device_allocator();

/// The CPU generator that does the drawing for one of the device's.
at::Generator host_generator(const at::Generator& generator);

void install_kernels();

}  // namespace deepshard::testing::sim
