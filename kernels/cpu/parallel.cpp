#include <ATen/Parallel.h>
#include <deepshard/kernels/cpu/parallel.h>

namespace deepshard::kernels::cpu {

void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) work(i);
  });
}

void parallel_parts(int64_t count, int64_t length,
                    const std::function<void(int64_t, int64_t)>& work) {
  parallel_for((count + length - 1) / length,
               [&](int64_t i) { work(i * length, std::min(count, (i + 1) * length)); });
}

}  // namespace deepshard::kernels::cpu
