#pragma once

#include <c10/util/Half.h>
#include <deepshard/kernels/gpu/tasks.h>

#include <cfloat>

// Each accelerator kernel is written as what one thread of one block does. The kernels use nothing
// of CUDA's, so tests run this very code on the CPU. If `run` returns a value, a block's values are
// joined with `add` in a fixed order, and one thread passes the total to `finish`.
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

/// Represents exp(peak) x sum, which a float alone could not hold.
struct Exponentials {
  float peak;
  float sum;
};

DEEPSHARD_ELEMENTWISE Exponentials add(const Exponentials& a, const Exponentials& b) {
  const float peak = ::fmaxf(a.peak, b.peak);
  return {peak, a.sum * ::expf(a.peak - peak) + b.sum * ::expf(b.peak - peak)};
}

DEEPSHARD_ELEMENTWISE double add(double a, double b) { return a + b; }

/// Loads one thread's share of a row. Padding reads as minus infinity.
template <class Element>
DEEPSHARD_ELEMENTWISE void load_logits(const Logits& logits, int64_t row, int64_t first,
                                       float (&values)[kPerThread]) {
  const Element* row_values = static_cast<const Element*>(logits.values) + row * logits.width;
  for (int64_t k = 0; k < kPerThread; ++k) {
    const int64_t column = first + k * kThreads;
    values[k] = column < logits.classes ? widen(row_values[column]) : -INFINITY;
  }
}

template <class Element>
struct LogSumExpKernel {
  LogSumExp task;

  DEEPSHARD_ELEMENTWISE Exponentials run(int64_t row, int thread) const {
    Exponentials total{-FLT_MAX, 0};
    for (int64_t first = thread; first < task.logits.classes; first += kPerBlock) {
      float values[kPerThread];
      load_logits<Element>(task.logits, row, first, values);
      Exponentials part{-FLT_MAX, 0};
      for (const float value : values) part.peak = ::fmaxf(part.peak, value);
      for (const float value : values) part.sum += ::expf(value - part.peak);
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
    const int64_t target = task.targets[row];
    Element* const gradient = static_cast<Element*>(task.gradient) + row * task.logits.width;
    for (int64_t first = thread; first < task.logits.width; first += kPerBlock) {
      float values[kPerThread];
      load_logits<Element>(task.logits, row, first, values);
      for (int64_t k = 0; k < kPerThread; ++k) {
        const int64_t column = first + k * kThreads;
        const float error = ::expf(values[k] - log_sum_exp) - (column == target ? 1.0F : 0.0F);
        if (column < task.logits.width) gradient[column] = narrow<Element>(error * factor);
      }
    }
  }
};

template <class Visitor>
void with_type(Type type, const Visitor& visit) {
  if (type == Type::fp32) return visit(float{});
  if (type == Type::bf16) return visit(Bf16Bits{});
  visit(c10::Half{});
}

template <Rule R, class Visitor>
void with_update_kernel(const Update& task, const Visitor& visit) {
  with_type(task.weight_type, [&](auto weight) {
    with_type(task.gradient_type, [&](auto gradient) {
      visit(UpdateKernel<R, decltype(weight), decltype(gradient)>{task});
    });
  });
}

/// Calls `visit` with the kernel for the task.
template <class Visitor>
void with_kernel(const Task& task, const Visitor& visit) {
  if (const auto* sum = std::get_if<Sum>(&task)) {
    with_type(sum->out_type, [&](auto out) {
      with_type(sum->row_type,
                [&](auto row) { visit(SumKernel<decltype(out), decltype(row)>{*sum}); });
    });
  } else if (const auto* update = std::get_if<Update>(&task)) {
    with_rule(update->rule, [&]<Rule R>() { with_update_kernel<R>(*update, visit); });
  } else if (const auto* forward = std::get_if<LogSumExp>(&task)) {
    with_type(forward->logits.type,
              [&](auto element) { visit(LogSumExpKernel<decltype(element)>{*forward}); });
  } else if (const auto* backward = std::get_if<LossGradient>(&task)) {
    with_type(backward->logits.type,
              [&](auto element) { visit(LossGradientKernel<decltype(element)>{*backward}); });
  } else {
    visit(DecideStepKernel{std::get<DecideStep>(task)});
  }
}

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
