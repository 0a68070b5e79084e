#pragma once

#include <deepshard/kernels/gpu/thread_share.h>

#include <cfloat>

// These are the kernels of the cross-entropy. kernels.h describes their form.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are host code
namespace deepshard::kernels::gpu {

/// Represents exp(peak) x sum, which a float alone could not hold.
struct Exponentials {
  float peak;
  float sum;
};

DEEPSHARD_ELEMENTWISE Exponentials add(const Exponentials& a, const Exponentials& b) {
  const float peak = ::fmaxf(a.peak, b.peak);
  return {peak, a.sum * ::expf(a.peak - peak) + b.sum * ::expf(b.peak - peak)};
}

/// Padding reads as minus infinity.
template <class Element>
DEEPSHARD_ELEMENTWISE ThreadShare load_logits(const Logits& logits, int64_t row, int64_t first) {
  return {row_of<Element>(logits.values, row, logits.width), first, logits.classes, -INFINITY};
}

template <class Element>
struct LogSumExpKernel {
  LogSumExp task;

  DEEPSHARD_ELEMENTWISE Exponentials run(int64_t row, int thread) const {
    Exponentials total{-FLT_MAX, 0};
    for (int64_t first = thread; first < task.logits.classes; first += kPerBlock) {
      const ThreadShare share = load_logits<Element>(task.logits, row, first);
      Exponentials part{-FLT_MAX, 0};
      for (const float value : share.values) part.peak = ::fmaxf(part.peak, value);
      for (const float value : share.values) part.sum += ::expf(value - part.peak);
      total = add(total, part);
    }
    return total;
  }

  DEEPSHARD_ELEMENTWISE void finish(int64_t row, const Exponentials& total) const {
    task.results[row] = total.peak + ::logf(total.sum);
  }
};

template <class Element>
struct LossGradientKernel {
  LossGradient task;

  DEEPSHARD_ELEMENTWISE void run(int64_t row, int thread) const {
    const float log_sum_exp = task.log_sum_exps[row];
    const float factor = task.factors[row];
    const float target_factor = task.target_factors != nullptr ? task.target_factors[row] : 0;
    const int64_t target = task.targets[row];
    Element* const gradient = static_cast<Element*>(task.gradient) + row * task.logits.width;
    for (int64_t first = thread; first < task.logits.width; first += kPerBlock) {
      const ThreadShare share = load_logits<Element>(task.logits, row, first);
      for_each_in_share(first, task.logits.width, [&](int64_t k, int64_t column) {
        const float softmax = ::expf(share[k] - log_sum_exp);
        const float one_hot = column == target ? 1.0F : 0.0F;
        gradient[column] = narrow<Element>(task.target_factors == nullptr
                                               ? (softmax - one_hot) * factor
                                               : softmax * factor + one_hot * target_factor);
      });
    }
  }
};

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
