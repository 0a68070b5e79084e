// This is the only kernel code that needs a GPU to run: the threads, and the sum over a block.
#include <deepshard/device/cuda/launch.h>
#include <deepshard/kernels/gpu/kernels.h>

namespace deepshard::kernels::gpu {
namespace {

// Without __grid_constant__, indexing the arguments would copy them all for each thread.
template <class Kernel>
__global__ void __launch_bounds__(kThreads) run_block(const __grid_constant__ Kernel kernel) {
  const auto thread = static_cast<int>(threadIdx.x);
  using Value = decltype(kernel.run(0, 0));
  if constexpr (std::is_void_v<Value>) {
    kernel.run(blockIdx.x, thread);
  } else {
    __shared__ Value values[kThreads];
    values[thread] = kernel.run(blockIdx.x, thread);
    for (int half = kThreads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (thread < half) values[thread] = add(values[thread], values[thread + half]);
    }
    if constexpr (AppliesTotal<Kernel>) {
      __syncthreads();
      kernel.apply(blockIdx.x, thread, values[0]);
    } else if (thread == 0) {
      kernel.finish(blockIdx.x, values[0]);
    }
  }
}

}  // namespace

cudaError_t launch(const Task& task, unsigned blocks, cudaStream_t stream) {
  with_kernel(task,
              [&](const auto& kernel) { run_block<<<blocks, kThreads, 0, stream>>>(kernel); });
  return cudaGetLastError();
}

}  // namespace deepshard::kernels::gpu
