#include <ATen/Parallel.h>
#include <deepshard/kernels/cpu/parallel.h>

#include <atomic>

namespace deepshard::kernels::cpu {

void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min<int64_t>(count, at::get_num_threads()), 1, [&](int64_t, int64_t) {
    for (int64_t i = next++; i < count; i = next++) work(i);
  });
}

void parallel_parts(int64_t count, int64_t length,
                    const std::function<void(int64_t, int64_t)>& work) {
  parallel_for((count + length - 1) / length,
               [&](int64_t i) { work(i * length, std::min(count, (i + 1) * length)); });
}

}  // namespace deepshard::kernels::cpu
