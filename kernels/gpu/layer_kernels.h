#pragma once

#include <deepshard/kernels/activations.h>
#include <deepshard/kernels/gpu/thread_share.h>

// These are the kernels for a decoder's layers between its matmuls. kernels.h describes their form.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are host code
namespace deepshard::kernels::gpu {

template <class Element>
DEEPSHARD_ELEMENTWISE ThreadShare load_gains(const NormRows& rows, int64_t first) {
  ThreadShare gains(static_cast<const Element*>(rows.weight), first, rows.width);
  for (float& gain : gains.values) gain += rows.adds_one ? 1.0F : 0.0F;
  return gains;
}

template <class Element>
struct NormalizeKernel {
  Normalize task;

  DEEPSHARD_ELEMENTWISE float run(int64_t row, int thread) const {
    const int64_t width = task.rows.width;
    float squares = 0;
    for (int64_t first = thread; first < width; first += kPerBlock) {
      const ThreadShare x(row_of<Element>(task.rows.x, row, width), first, width);
      const ThreadShare residual(row_of<Element>(task.residual, row, width), first, width);
      for_each_in_share(first, width, [&](int64_t k, int64_t i) {
        const auto sum = narrow<Element>(x[k] + residual[k]);
        if (task.residual != nullptr) static_cast<Element*>(task.sum)[row * width + i] = sum;
        squares += widen(sum) * widen(sum);
      });
    }
    return squares;
  }

  DEEPSHARD_ELEMENTWISE void apply(int64_t row, int thread, float squares) const {
    const int64_t width = task.rows.width;
    const float inverse = 1 / ::sqrtf(squares / static_cast<float>(width) + task.epsilon);
    if (thread == 0) task.rows.inverses[row] = inverse;
    const void* const input = task.residual != nullptr ? task.sum : task.rows.x;
    for (int64_t first = thread; first < width; first += kPerBlock) {
      const ThreadShare x(row_of<Element>(input, row, width), first, width);
      const ThreadShare gains = load_gains<Element>(task.rows, first);
      for_each_in_share(first, width, [&](int64_t k, int64_t i) {
        static_cast<Element*>(task.out)[row * width + i] =
            narrow<Element>(x[k] * inverse * gains[k]);
      });
    }
  }
};

template <class Element>
struct NormInputGradientKernel {
  NormInputGradient task;

  /// Calls work(i, normalized, weighted, addend) for each of the thread's columns.
  template <class Work>
  DEEPSHARD_ELEMENTWISE void for_each_column(int64_t row, int thread, const void* addends,
                                             const Work& work) const {
    const int64_t width = task.rows.width;
    const float inverse = task.rows.inverses[row];
    for (int64_t first = thread; first < width; first += kPerBlock) {
      const ThreadShare x(row_of<Element>(task.rows.x, row, width), first, width);
      const ThreadShare gradient(row_of<Element>(task.gradient, row, width), first, width);
      const ThreadShare addend(row_of<Element>(addends, row, width), first, width);
      const ThreadShare gains = load_gains<Element>(task.rows, first);
      for_each_in_share(first, width, [&](int64_t k, int64_t i) {
        work(i, x[k] * inverse, gradient[k] * gains[k], addend[k]);
      });
    }
  }

  DEEPSHARD_ELEMENTWISE float run(int64_t row, int thread) const {
    float sum = 0;
    for_each_column(row, thread, nullptr, [&](int64_t, float normalized, float weighted, float) {
      sum += weighted * normalized;
    });
    return sum;
  }

  DEEPSHARD_ELEMENTWISE void apply(int64_t row, int thread, float sum) const {
    const float along = sum / static_cast<float>(task.rows.width);
    const float inverse = task.rows.inverses[row];
    Element* const out = static_cast<Element*>(task.out) + row * task.rows.width;
    for_each_column(row, thread, task.addend,
                    [&](int64_t i, float normalized, float weighted, float addend) {
                      out[i] = narrow<Element>((weighted - normalized * along) * inverse + addend);
                    });
  }
};

template <class Element>
struct NormWeightGradientKernel {
  NormWeightGradient task;

  DEEPSHARD_ELEMENTWISE void run(int64_t block, int thread) const {
    const int64_t width = task.rows.width;
    const int64_t across = (width + kThreads - 1) / kThreads;
    const int64_t column = block % across * kThreads + thread;
    if (column >= width) return;
    const int64_t first = block / across * NormWeightGradient::kRows;
    const int64_t end = first + NormWeightGradient::kRows;
    float sum = 0;
    for (int64_t row = first; row < (end < task.row_count ? end : task.row_count); ++row) {
      sum += widen(row_of<Element>(task.gradient, row, width)[column]) *
             (widen(row_of<Element>(task.rows.x, row, width)[column]) * task.rows.inverses[row]);
    }
    task.sums[block / across * width + column] = sum;
  }
};

template <class Element>
struct RotateKernel {
  Rotate task;

  DEEPSHARD_ELEMENTWISE void run(int64_t token, int thread) const {
    const int64_t sample = token / task.length;
    const int64_t position = token % task.length;
    const int64_t in_table = sample * task.table_stride + position * task.size;
    const Element* const cosines = static_cast<const Element*>(task.cosines) + in_table;
    const Element* const sines = static_cast<const Element*>(task.sines) + in_table;
    const Element* const heads = static_cast<const Element*>(task.x) + sample * task.sample_stride +
                                 position * task.token_stride;
    const int half = task.size / 2;
    for (int pair = thread; pair < task.heads * half; pair += kThreads) {
      const int head = pair / half;
      const int low = pair % half;
      const int high = low + half;
      const float first = widen(heads[head * task.head_stride + low]);
      const float second = widen(heads[head * task.head_stride + high]);
      const float of_low =
          first * widen(cosines[low]) + second * widen(sines[task.transposed ? high : low]);
      const float of_high =
          second * widen(cosines[high]) + first * widen(sines[task.transposed ? low : high]);
      Element* const out =
          static_cast<Element*>(task.out) + (token * task.heads + head) * task.size;
      out[low] = narrow<Element>(of_low);
      out[high] = narrow<Element>(of_high);
    }
  }
};

template <class Function, class Element>
struct GatedKernel {
  Gated task;

  DEEPSHARD_ELEMENTWISE void run(int64_t block, int thread) const {
    const int64_t across = (task.width + kPerBlock - 1) / kPerBlock;
    const int64_t row = block / across;
    const int64_t first = block % across * kPerBlock + thread;
    const auto load = [&](const Strided& matrix) {
      return ThreadShare(row_of<Element>(matrix.values, row, matrix.stride), first, task.width);
    };
    const ThreadShare x = load(task.x);
    const ThreadShare up = load(task.up);
    const ThreadShare gradient = load(task.gradient);
    for_each_in_share(first, task.width, [&](int64_t k, int64_t column) {
      const int64_t i = row * task.width + column;
      const Activated at = Function::of(x[k]);
      if (task.gradient.values == nullptr) {
        static_cast<Element*>(task.out)[i] = narrow<Element>(at.value * up[k]);
      } else {
        static_cast<Element*>(task.out)[i] = narrow<Element>(gradient[k] * up[k] * at.slope);
        static_cast<Element*>(task.of_up)[i] = narrow<Element>(gradient[k] * at.value);
      }
    });
  }
};

}  // namespace deepshard::kernels::gpu
// NOLINTEND(modernize-avoid-c-arrays)
