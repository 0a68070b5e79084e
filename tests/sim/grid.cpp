#include <deepshard/device/grid/kernels.h>
#include <deepshard/tests/sim/grid.h>

#include <array>

namespace deepshard::testing::sim {

void run_grid(const device::grid::Task& task, int64_t blocks) {
  namespace grid = device::grid;
  grid::with_kernel(task, [&](const auto& kernel) {
    using Value = decltype(kernel.run(0, 0));
    // Backwards, since no kernel may count on an order.
    for (int64_t block = blocks; block-- > 0;) {
      if constexpr (std::is_void_v<Value>) {
        for (int thread = grid::kThreads; thread-- > 0;) kernel.run(block, thread);
      } else {
        std::array<Value, grid::kThreads> values{};
        for (int thread = grid::kThreads; thread-- > 0;) values[thread] = kernel.run(block, thread);
        for (int half = grid::kThreads / 2; half > 0; half /= 2) {
          for (int i = 0; i < half; ++i) values[i] = grid::add(values[i], values[i + half]);
        }
        kernel.finish(block, values[0]);
      }
    }
  });
}

}  // namespace deepshard::testing::sim
