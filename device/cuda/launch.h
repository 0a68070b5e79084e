#pragma once

#include <cuda_runtime_api.h>

namespace deepshard::kernels::gpu {

struct Task;

/// Defined in kernels/gpu/cuda_launch.cu.
cudaError_t launch(const Task& task, unsigned blocks, cudaStream_t stream);

}  // namespace deepshard::kernels::gpu
