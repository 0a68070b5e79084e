#pragma once

#include <cuda_runtime_api.h>
#include <deepshard/device/grid/tasks.h>

namespace deepshard::device::cuda {

cudaError_t launch(const grid::Task& task, unsigned blocks, cudaStream_t stream);

}  // namespace deepshard::device::cuda
