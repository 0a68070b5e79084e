#pragma once

#include <deepshard/kernels/gpu/tasks.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are host code
namespace deepshard::kernels::gpu {

/// Holds the elements `first`, `first` + kThreads, and so on, of a row. A kernel loads them all
/// before it stores anything, so that the loads are in flight together.
struct ThreadShare {
  /// Elements from `end` on read as `padding`, and so do all if `row` is null.
  template <class Element>
  DEEPSHARD_ELEMENTWISE ThreadShare(const Element* row, int64_t first, int64_t end,
                                    float padding = 0) {
    for (int64_t k = 0; k < kPerThread; ++k) {
      const int64_t i = first + k * kThreads;
      values[k] = row != nullptr && i < end ? widen(row[i]) : padding;
    }
  }

  DEEPSHARD_ELEMENTWISE float operator[](int64_t k) const { return values[k]; }

  float values[kPerThread];
};

/// Calls work(k, i) for each element i of such a share.
template <class Work>
DEEPSHARD_ELEMENTWISE void for_each_in_share(int64_t first, int64_t end, const Work& work) {
  for (int64_t k = 0; k < kPerThread; ++k) {
    if (const int64_t i = first + k * kThreads; i < end) work(k, i);
  }
}

/// Returns null for a null `matrix`.
template <class Element>
DEEPSHARD_ELEMENTWISE const Element* row_of(const void* matrix, int64_t row, int64_t stride) {
  return matrix != nullptr ? static_cast<const Element*>(matrix) + row * stride : nullptr;
}

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
