#include <deepshard/kernels/gpu/kernels.h>
#include <deepshard/tests/sim/grid.h>

#include <array>

namespace deepshard::testing::sim {

void run_grid(const kernels::gpu::Task& task, int64_t blocks) {
  namespace gpu = kernels::gpu;
  gpu::with_kernel(task, [&](const auto& kernel) {
    using Value = decltype(kernel.run(0, 0));
    // Backwards, since no kernel may count on an order.
    for (int64_t block = blocks; block-- > 0;) {
      if constexpr (std::is_void_v<Value>) {
        for (int thread = gpu::kThreads; thread-- > 0;) kernel.run(block, thread);
      } else {
        std::array<Value, gpu::kThreads> values{};
        for (int thread = gpu::kThreads; thread-- > 0;) values[thread] = kernel.run(block, thread);
        for (int half = gpu::kThreads / 2; half > 0; half /= 2) {
          for (int i = 0; i < half; ++i) values[i] = gpu::add(values[i], values[i + half]);
        }
        if constexpr (gpu::AppliesTotal<std::remove_cvref_t<decltype(kernel)>>) {
          for (int thread = gpu::kThreads; thread-- > 0;) kernel.apply(block, thread, values[0]);
        } else {
          kernel.finish(block, values[0]);
        }
      }
    }
  });
}

}  // namespace deepshard::testing::sim
