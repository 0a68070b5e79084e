#pragma once

#include <cuda_runtime_api.h>

namespace deepshard::kernels::gpu {

struct Task;

/// Launches the task's kernel. It is defined in kernels/gpu/cuda_launch.cu.
cudaError_t launch(const Task& task, unsigned blocks, cudaStream_t stream);

}  // namespace deepshard::kernels::gpu
