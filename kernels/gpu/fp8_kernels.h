#pragma once

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <deepshard/kernels/gpu/thread_share.h>

#include <cfloat>

// These kernels find a tensor's FP8 scale, and cast it. kernels.h describes their form.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are host code
namespace deepshard::kernels::gpu {

/// The largest magnitude so far, or NaN after a NaN.
struct Magnitude {
  float value;
};

DEEPSHARD_ELEMENTWISE Magnitude add(Magnitude a, Magnitude b) {
  return a.value < b.value || b.value != b.value ? b : a;  // NOLINT(misc-redundant-expression)
}

template <class Element>
struct AmaxKernel {
  Amax task;

  DEEPSHARD_ELEMENTWISE Magnitude run(int64_t block, int thread) const {
    const ThreadShare share(static_cast<const Element*>(task.input.values),
                            block * kPerBlock + thread, task.input.count);
    Magnitude amax{0};
    for (const float value : share.values) amax = add(amax, {::fabsf(value)});
    return amax;
  }

  DEEPSHARD_ELEMENTWISE void finish(int64_t block, Magnitude amax) const {
    task.amaxes[block] = amax.value;
  }
};

struct Fp8ScaleKernel {
  Fp8Scale task;

  DEEPSHARD_ELEMENTWISE Magnitude run(int64_t /*block*/, int thread) const {
    Magnitude amax{0};
    for (int64_t i = thread; i < task.count; i += kThreads) amax = add(amax, {task.amaxes[i]});
    return amax;
  }

  DEEPSHARD_ELEMENTWISE void finish(int64_t /*block*/, Magnitude total) const {
    const auto finite = [](float scale) { return scale > FLT_MAX ? FLT_MAX : scale; };
    const float amax = total.value;
    float scale = finite(*task.limit / amax);
    if (task.delayed != nullptr) {
      const float known = finite(*task.delayed / task.carried);
      if (known * amax <= task.most_scaled && known * task.most_waste >= scale) scale = known;
    }
    if (task.seen != nullptr) *task.seen = add(Magnitude{*task.seen}, {amax / task.carried}).value;
    *task.scale = scale;
    *task.factor = amax <= FLT_MAX ? 1 / scale : NAN;
  }
};

template <class Element>
struct Fp8CastKernel {
  Fp8Cast task;

  DEEPSHARD_ELEMENTWISE void run(int64_t block, int thread) const {
    const int64_t first = block * kPerBlock + thread;
    const ThreadShare share(static_cast<const Element*>(task.input.values), first,
                            task.input.count);
    const float scale = *task.scale;
    const float largest = task.is_e5m2 ? 57'344.0F : 448.0F;
    for_each_in_share(first, task.input.count, [&](int64_t k, int64_t i) {
      const float scaled = share[k] * scale;
      const float clamped = ::fabsf(scaled) > largest ? ::copysignf(largest, scaled) : scaled;
      task.out[i] = task.is_e5m2 ? c10::Float8_e5m2(clamped).x : c10::Float8_e4m3fn(clamped).x;
    });
  }
};

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
