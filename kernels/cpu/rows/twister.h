#pragma once

// These row kernels draw what LibTorch's `bernoulli_` draws from its Mersenne Twister, a whole
// state's worth at a time.

#include <deepshard/kernels/cpu/rows/math.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

DEEPSHARD_ELEMENTWISE uint32_t twisted(uint32_t word, uint32_t following, uint32_t far) {
  const uint32_t joined = (word & 0x80000000U) | (following & 0x7FFFFFFFU);
  return far ^ (joined >> 1) ^ ((0U - (following & 1)) & 0x9908B0DFU);
}

inline void twist(Twister& twister) {
  constexpr int64_t kFar = 397;
  constexpr int64_t kWords = Twister::kWords;
  uint32_t* words = twister.words;
#pragma omp simd safelen(128)
  for (int64_t i = 0; i < kWords - kFar; ++i)
    words[i] = twisted(words[i], words[i + 1], words[i + kFar]);
#pragma omp simd safelen(128)
  for (int64_t i = kWords - kFar; i < kWords - 1; ++i)
    words[i] = twisted(words[i], words[i + 1], words[i + kFar - kWords]);
  words[kWords - 1] = twisted(words[kWords - 1], words[0], words[kFar - 1]);
  twister.used = 0;
}

DEEPSHARD_ELEMENTWISE uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9D2C5680U;
  word ^= (word << 15) & 0xEFC60000U;
  return word ^ (word >> 18);
}

inline void skip_draws(Twister& twister, int64_t count) {
  int64_t words = 2 * count;
  while (words > Twister::kWords - twister.used) {
    words -= Twister::kWords - twister.used;
    twist(twister);
  }
  twister.used += words;
}

/// A draw is the low 53 bits of two words, as a fraction.
template <class Element>
void bernoulli(Twister& twister, double probability, float success, Element* out, int64_t count) {
  const auto bound = static_cast<uint64_t>(__builtin_ceil(probability * 0x1p53));
  const auto high_bound = static_cast<uint32_t>(bound >> 32);
  const auto low_bound = static_cast<uint32_t>(bound);
  const auto one = narrow<Element>(success);
  const auto draw = [=](uint32_t first, uint32_t second) {
    const uint32_t high = tempered(first) & 0x1FFFFFU;
    return high < high_bound + (tempered(second) < low_bound ? 1U : 0U) ? one : Element{};
  };
  while (count > 0) {
    if (twister.used == Twister::kWords) twist(twister);
    const uint32_t* words = twister.words + twister.used;
    const int64_t pairs = (Twister::kWords - twister.used) / 2;
    const int64_t now = pairs == 0 ? 1 : pairs < count ? pairs : count;
    if (pairs == 0) {
      const uint32_t last = *words;
      twist(twister);
      *out = draw(last, twister.words[twister.used++]);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < now; ++i) out[i] = draw(words[2 * i], words[2 * i + 1]);
      twister.used += 2 * now;
    }
    out += now;
    count -= now;
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
