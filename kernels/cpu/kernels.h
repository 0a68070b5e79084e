#pragma once

#include <deepshard/kernels/optimizer_math.h>

#include <cstdint>

namespace deepshard::kernels::cpu {

/// out = parts[0] + parts[1] + ... (+ out), summed in that order in fp32. Elements are fp32 or
/// bf16.
struct SumTask {
  void* out;
  bool out_is_bf16;
  bool accumulate;
  const void* const* parts;
  int64_t part_count;
  bool parts_are_bf16;
};

struct UpdateTask {
  Rule rule;
  Coefficients<float> coefficients;
  float* master;
  void* bf16_weights;  ///< null if `master` is the parameters
  const void* gradient;
  bool gradient_is_bf16;
  float* first;
  float* second;
};

/// The kernels of one instruction set. Each works on elements [begin, end), on the calling thread.
/// Every instruction set gives the same bits.
struct Kernels {
  const char* name;
  /// Returns the sum of the squares of the results, as stored.
  double (*sum)(const SumTask& task, int64_t begin, int64_t end);
  LambSquares (*update)(const UpdateTask& task, int64_t begin, int64_t end);
};

// kernels.cpp is compiled once for each of these.
extern const Kernels kPortable;
extern const Kernels kAvx2;
extern const Kernels kAvx512;

}  // namespace deepshard::kernels::cpu
