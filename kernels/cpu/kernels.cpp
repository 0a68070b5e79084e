// These plain loops are vectorised by the compiler, once per instruction set, with
// DEEPSHARD_KERNELS naming the table. Like gemm.cpp, this file must not instantiate shared inline
// functions.
#include <deepshard/kernels/cpu/kernels.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are shared inline functions
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kBlock = 256;  // small enough to keep all the streams from memory in flight
constexpr int64_t kLanes = 32;

/// The hardware's prefetcher stops at every 4 KB boundary, and one core needs more in flight.
template <class Element>
void fetch_ahead(const Element* block) {
  const char* ahead = reinterpret_cast<const char*>(block + 4 * kBlock);
  for (uint64_t byte = 0; byte < kBlock * sizeof(Element); byte += 64) {
    __builtin_prefetch(ahead + byte, 0, 2);
  }
}

/// Sums squares in a fixed number of lanes, so that the order is the same at every vector width.
class SquareSum {
 public:
  void add(const float* values, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) lanes_[lane] += square(values[i + lane]);
    }
    for (; i < count; ++i) lanes_[i % kLanes] += square(values[i]);
  }

  double total() const {
    double sum = 0;
    for (const double lane : lanes_) sum += lane;
    return sum;
  }

 private:
  double lanes_[kLanes] = {};
};

template <class Out, class Part>
double sum_as(const SumTask& task, int64_t begin, int64_t end) {
  SquareSum squares;
  alignas(64) float block[kBlock]{};
  const bool unchanged = task.part_count == 1 && task.parts[0] == task.out && !task.accumulate;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t count = end - at < kBlock ? end - at : kBlock;
    for (int64_t p = 0; p < task.part_count; ++p) {
      const Part* part = static_cast<const Part*>(task.parts[p]) + at;
      fetch_ahead(part);
      for (int64_t i = 0; i < count; ++i)
        block[i] = p == 0 ? widen(part[i]) : block[i] + widen(part[i]);
    }
    Out* out = static_cast<Out*>(task.out) + at;
    if (!unchanged) {
      fetch_ahead(out);
      if (task.accumulate) {
        for (int64_t i = 0; i < count; ++i) block[i] += widen(out[i]);
      }
      for (int64_t i = 0; i < count; ++i) {
        out[i] = narrow<Out>(block[i]);
        block[i] = widen(out[i]);
      }
    }
    squares.add(block, count);
  }
  return squares.total();
}

double sum(const SumTask& task, int64_t begin, int64_t end) {
  if (task.out_is_bf16) {
    return (task.parts_are_bf16 ? sum_as<Bf16Bits, Bf16Bits> : sum_as<Bf16Bits, float>)(task, begin,
                                                                                        end);
  }
  return (task.parts_are_bf16 ? sum_as<float, Bf16Bits> : sum_as<float, float>)(task, begin, end);
}

template <Rule R, class Gradient, class Weight>
LambSquares update_as(const UpdateTask& task, int64_t begin, int64_t end) {
  const Coefficients<float> coefficients = task.coefficients;
  const UpdateArrays<Weight, Gradient> arrays{task.master, static_cast<Weight*>(task.bf16_weights),
                                              static_cast<const Gradient*>(task.gradient),
                                              task.first, task.second};
  SquareSum weight_squares;
  SquareSum direction_squares;
  alignas(64) float directions[kBlock];
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t stop = end - at < kBlock ? end : at + kBlock;
    fetch_ahead(arrays.master + at);
    fetch_ahead(arrays.gradient + at);
    if constexpr (!std::is_same_v<Weight, float>) fetch_ahead(arrays.weights + at);
    if constexpr (kMoments<R> > 0) fetch_ahead(arrays.first + at);
    if constexpr (kMoments<R> > 1) fetch_ahead(arrays.second + at);
#pragma omp simd
    for (int64_t i = at; i < stop; ++i) {
      const float direction = update_element<R>(coefficients, arrays, i);
      if constexpr (R == Rule::lamb_measure) directions[i - at] = direction;
    }
    if constexpr (R == Rule::lamb_measure) {
      weight_squares.add(arrays.master + at, stop - at);
      direction_squares.add(directions, stop - at);
    }
  }
  return {weight_squares.total(), direction_squares.total()};
}

LambSquares update(const UpdateTask& task, int64_t begin, int64_t end) {
  return with_rule(task.rule, [&]<Rule R>() {
    if (task.bf16_weights != nullptr) {
      return (task.gradient_is_bf16 ? update_as<R, Bf16Bits, Bf16Bits>
                                    : update_as<R, float, Bf16Bits>)(task, begin, end);
    }
    return (task.gradient_is_bf16 ? update_as<R, Bf16Bits, float>
                                  : update_as<R, float, float>)(task, begin, end);
  });
}

}  // namespace

const Kernels DEEPSHARD_KERNELS{DEEPSHARD_KERNELS_NAME, sum, update};

}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays)
