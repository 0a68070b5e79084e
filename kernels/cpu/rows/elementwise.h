#pragma once

// These are the row kernels for activations, rotary positions and a GRU's gates.

#include <deepshard/kernels/cpu/rows/math.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

template <class Function, class Element>
void activate(const Element* x, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = narrow<Element>(Function::of(widen(x[i])).value);
}

template <class Function, class Element>
void activate_gradient(const Element* gradient, const Element* x, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(widen(gradient[i]) * Function::of(widen(x[i])).slope);
}

template <class Function, class Element>
void gate(const Element* x, const Element* up, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(Function::of(widen(x[i])).value * widen(up[i]));
}

template <class Function, class Element>
void gate_gradient(const Element* gradient, const Element* x, const Element* up, Element* of_x,
                   Element* of_up, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const Activated at = Function::of(widen(x[i]));
    of_x[i] = narrow<Element>(widen(gradient[i]) * widen(up[i]) * at.slope);
    of_up[i] = narrow<Element>(widen(gradient[i]) * at.value);
  }
}

template <class Function, class Element>
constexpr ActivationKernels<Element> kActivation{
    activate<Function, Element>, activate_gradient<Function, Element>, gate<Function, Element>,
    gate_gradient<Function, Element>};

template <class Element>
void rotate(const Element* x, const Element* cosines, const Element* sines, bool transposed,
            Element* out, int64_t count) {
  const int64_t half = count / 2;
  const Element* first_sines = sines + (transposed ? half : 0);
  const Element* second_sines = sines + (transposed ? 0 : half);
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float first = widen(x[i]);
    const float second = widen(x[half + i]);
    out[i] = narrow<Element>(first * widen(cosines[i]) + second * widen(first_sines[i]));
    out[half + i] =
        narrow<Element>(second * widen(cosines[half + i]) + first * widen(second_sines[i]));
  }
}

inline void gru(const GruInputs& inputs, float* next, float* saved, int64_t count) {
  const GruInputs in = inputs;  // so that the stores below cannot alias it
  const auto from_input = [=](int64_t i) { return in.from_input[i] + in.input_bias[i]; };
  const auto from_state = [=](int64_t i) { return in.from_state[i] + in.state_bias[i]; };
#pragma omp simd
  for (int64_t i = 0; i < 2 * count; ++i) saved[i] = logistic(from_input(i) + from_state(i)).value;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float gated = saved[2 * count + i] = from_state(2 * count + i);
    const float candidate = saved[3 * count + i] =
        hyperbolic_tangent(from_input(2 * count + i) + saved[i] * gated);
    const float change = saved[4 * count + i] = in.state[i] - candidate;
    next[i] = change * saved[count + i] + candidate;
  }
}

inline void gru_gradient(const float* gradient, const float* saved, float* of_from_input,
                         float* of_from_state, float* of_state, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float reset = saved[i];
    const float update = saved[count + i];
    const float candidate = saved[3 * count + i];
    const float of_candidate = gradient[i] * (1 - update) * (1 - candidate * candidate);
    of_from_input[i] = of_from_state[i] = of_candidate * saved[2 * count + i] * reset * (1 - reset);
    of_from_input[count + i] = of_from_state[count + i] =
        gradient[i] * saved[4 * count + i] * update * (1 - update);
    of_from_input[2 * count + i] = of_candidate;
    of_from_state[2 * count + i] = of_candidate * reset;
    of_state[i] = gradient[i] * update;
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
