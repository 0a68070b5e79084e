#pragma once

#include <deepshard/kernels/gpu/tasks.h>

// These kernels sum gradients and update parameters. kernels.h describes their form.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are host code
namespace deepshard::kernels::gpu {

template <class Out, class Row>
struct SumKernel {
  Sum task;

  DEEPSHARD_ELEMENTWISE double run(int64_t block, int thread) const {
    const int64_t first = block * kPerBlock + thread;
    auto* const out = static_cast<Out*>(task.out);
    // A row's loads come before any store, so that they are in flight together.
    float sums[kPerThread] = {};
    for (int64_t r = 0; r < task.row_count; ++r) {
      const Row* row = static_cast<const Row*>(task.rows) + r * task.length;
      for (int64_t k = 0; k < kPerThread; ++k) {
        const int64_t i = first + k * kThreads;
        const float term = i < task.length ? widen(row[i]) : 0;
        sums[k] = r == 0 ? term : sums[k] + term;
      }
    }
    const bool unchanged = task.rows == task.out && task.row_count == 1 && !task.accumulate;
    double squares = 0;
    for (int64_t k = 0; k < kPerThread; ++k) {
      const int64_t i = first + k * kThreads;
      if (i >= task.length) continue;
      const Out result = narrow<Out>(task.accumulate ? sums[k] + widen(out[i]) : sums[k]);
      if (!unchanged) out[i] = result;
      squares += square(widen(result));
    }
    return squares;
  }

  DEEPSHARD_ELEMENTWISE void finish(int64_t block, double total) const {
    task.squares[block] = total;
  }
};

struct DecideStepKernel {
  DecideStep task;

  DEEPSHARD_ELEMENTWISE void run(int64_t /*block*/, int thread) const {
    if (thread == 0) *task.decision = decide_step(task.rule, *task.squares, *task.faults);
  }
};

DEEPSHARD_ELEMENTWISE LambSquares add(const LambSquares& a, const LambSquares& b) {
  return {a.weight + b.weight, a.direction + b.direction};
}

template <Rule R, class Weight, class Gradient>
struct UpdateKernel {
  Update task;

  DEEPSHARD_ELEMENTWISE auto run(int64_t block, int thread) const {
    LambSquares sums{};
    if (task.decision == nullptr || task.decision->applies != 0) sums = update(block, thread);
    if constexpr (R == Rule::lamb_measure) return sums;
  }

  DEEPSHARD_ELEMENTWISE void finish(int64_t block, const LambSquares& total) const {
    task.sums[block] = total;
  }

  DEEPSHARD_ELEMENTWISE LambSquares update(int64_t block, int thread) const {
    int index = 0;
    while (block >= task.segments[index].end_block) ++index;
    const Update::Segment& segment = task.segments[index];
    Coefficients<float> coefficients = segment.coefficients;
    if (task.decision != nullptr)
      coefficients.gradient_scale = static_cast<float>(task.decision->gradient_scale);
    if (segment.trust != nullptr)
      coefficients.rate = static_cast<float>(coefficients.rate * *segment.trust);

    const UpdateArrays<Weight, Gradient> arrays{task.master, static_cast<Weight*>(task.weights),
                                                static_cast<const Gradient*>(task.gradient),
                                                task.first, task.second};
    const int64_t first_block = index == 0 ? 0 : task.segments[index - 1].end_block;
    const int64_t begin = segment.begin + (block - first_block) * kPerBlock;
    const int64_t end = begin + kPerBlock < segment.end ? begin + kPerBlock : segment.end;
    LambSquares sums{};
    for (int64_t i = begin + thread; i < end; i += kThreads) {
      const float direction = update_element<R>(coefficients, arrays, i);
      if (R == Rule::lamb_measure) sums = add(sums, {square(arrays.master[i]), square(direction)});
    }
    return sums;
  }
};

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
