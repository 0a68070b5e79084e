// Plain loops that the compiler vectorises, built once per instruction set with DEEPSHARD_KERNELS
// naming the table. Like gemm.cpp, this file must not instantiate shared inline functions.
#include <deepshard/device/cpu/kernels.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are shared inline functions
namespace deepshard::device::cpu {
namespace {

constexpr int64_t kBlock = 256;  // small enough to keep all the streams from memory in flight
constexpr int64_t kLanes = 32;

float widen(float value) { return value; }
float widen(uint16_t bf16) { return __builtin_bit_cast(float, uint32_t{bf16} << 16); }

template <class Element>
Element narrow(float value) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return value;
  } else {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return static_cast<uint16_t>(__builtin_isnan(value) ? 0x7FC0 : nearest_even);
  }
}

/// The hardware's prefetcher stops at every 4 KB boundary, and one core needs more in flight.
template <class Element>
void fetch_ahead(const Element* block) {
  const char* ahead = reinterpret_cast<const char*>(block + 4 * kBlock);
  for (uint64_t byte = 0; byte < kBlock * sizeof(Element); byte += 64) {
    __builtin_prefetch(ahead + byte, 0, 2);
  }
}

/// A fixed number of running sums, so that the order is the same at every vector width. They are
/// doubles because the square of a large finite gradient overflows a float.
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
  static double square(double value) { return value * value; }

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
    return (task.parts_are_bf16 ? sum_as<uint16_t, uint16_t> : sum_as<uint16_t, float>)(task, begin,
                                                                                        end);
  }
  return (task.parts_are_bf16 ? sum_as<float, uint16_t> : sum_as<float, float>)(task, begin, end);
}

struct FloatMath {
  using Value = float;
  static float sqrt(float x) { return __builtin_sqrtf(x); }
  static float sign(float x) { return (x > 0 ? 1.0F : 0.0F) - (x < 0 ? 1.0F : 0.0F); }
};

template <Rule R, class Gradient, bool Bf16Weights>
LambSquares update_as(const UpdateTask& task, int64_t begin, int64_t end) {
  const Coefficients<float> coefficients = task.coefficients;
  float* const master = task.master;
  uint16_t* const weights = task.bf16_weights;
  const auto* const gradient = static_cast<const Gradient*>(task.gradient);
  float* const first = task.first;
  float* const second = task.second;
  SquareSum weight_squares;
  SquareSum direction_squares;
  alignas(64) float directions[kBlock];
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t stop = end - at < kBlock ? end : at + kBlock;
    fetch_ahead(master + at);
    fetch_ahead(gradient + at);
    if constexpr (Bf16Weights) fetch_ahead(weights + at);
    if constexpr (kMoments<R> > 0) fetch_ahead(first + at);
    if constexpr (kMoments<R> > 1) fetch_ahead(second + at);
#pragma omp simd
    for (int64_t i = at; i < stop; ++i) {
      float w = master[i];
      // See "Edited weights" in update.h.
      if constexpr (Bf16Weights) w = narrow<uint16_t>(w) == weights[i] ? w : widen(weights[i]);
      float g = widen(gradient[i]);
      float m = kMoments<R> > 0 ? first[i] : 0;
      float v = kMoments<R> > 1 ? second[i] : 0;
      apply_rule<R, FloatMath>(coefficients, w, g, m, v);
      master[i] = w;
      if constexpr (Bf16Weights) weights[i] = narrow<uint16_t>(w);
      if constexpr (kMoments<R> > 0) first[i] = m;
      if constexpr (kMoments<R> > 1) second[i] = v;
      if constexpr (R == Rule::lamb_measure) directions[i - at] = g;
    }
    if constexpr (R == Rule::lamb_measure) {
      weight_squares.add(master + at, stop - at);
      direction_squares.add(directions, stop - at);
    }
  }
  return {weight_squares.total(), direction_squares.total()};
}

LambSquares update(const UpdateTask& task, int64_t begin, int64_t end) {
  return with_rule(task.rule, [&]<Rule R>() {
    if (task.bf16_weights != nullptr) {
      return (task.gradient_is_bf16 ? update_as<R, uint16_t, true>
                                    : update_as<R, float, true>)(task, begin, end);
    }
    return (task.gradient_is_bf16 ? update_as<R, uint16_t, false>
                                  : update_as<R, float, false>)(task, begin, end);
  });
}

}  // namespace

const Kernels DEEPSHARD_KERNELS{DEEPSHARD_KERNELS_NAME, sum, update};

}  // namespace deepshard::device::cpu
// NOLINTEND(modernize-avoid-c-arrays)
