#pragma once

#include <cstdint>
#include <functional>

namespace deepshard::kernels::cpu {

/// Runs work(0) to work(count - 1) on LibTorch's intra-op threads. A thread that is free takes the
/// next index.
void parallel_for(int64_t count, const std::function<void(int64_t)>& work);

/// Runs work(begin, end) on parts of [0, count) that are `length` long, except for the last.
void parallel_parts(int64_t count, int64_t length,
                    const std::function<void(int64_t, int64_t)>& work);

}  // namespace deepshard::kernels::cpu
