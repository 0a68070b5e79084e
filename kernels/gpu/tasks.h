#pragma once

#include <deepshard/kernels/optimizer_math.h>

#include <variant>

// These tasks are the arguments of an accelerator's kernels. All pointers are to device memory.
namespace deepshard::kernels::gpu {

inline constexpr int kThreads = 256;  ///< of a block
inline constexpr int kPerThread = 8;
inline constexpr int64_t kPerBlock = int64_t{kThreads} * kPerThread;

constexpr int64_t blocks_for(int64_t elements) { return (elements + kPerBlock - 1) / kPerBlock; }

enum class Type : uint8_t { fp32, bf16, fp16 };

/// out = rows[0] + rows[1] + ... (+ out), summed in that order in fp32.
struct Sum {
  void* out;
  Type out_type;
  const void* rows;
  Type row_type;
  int64_t row_count;
  int64_t length;
  bool accumulate;
  double* squares;  ///< by block, of the results as stored
};

struct DecideStep {
  ClipOptions rule;
  const double* squares;
  const double* faults;
  StepDecision* decision;
};

/// Updates the elements of several parameters in one launch, whose arguments must stay below 4 KB.
struct Update {
  static constexpr int kMostSegments = 40;
  struct Segment {
    int64_t begin;
    int64_t end;
    int64_t end_block;    ///< its blocks follow those of the segment before
    const double* trust;  ///< a further factor of the learning rate, or null
    Coefficients<float> coefficients;
  };

  Rule rule;
  float* master;
  void* weights;
  Type weight_type;
  const void* gradient;
  Type gradient_type;
  float* first;
  float* second;
  const StepDecision* decision;     ///< or null
  LambSquares* sums;                ///< by block, for Rule::lamb_measure
  Segment segments[kMostSegments];  // NOLINT(modernize-avoid-c-arrays): device code reads it
};
static_assert(sizeof(Update) <= 4096);

/// A matrix of logits, of which each row gets one block. Columns from `classes` on are padding.
struct Logits {
  const void* values;
  Type type;
  int64_t width;
  int64_t classes;
};

struct LogSumExp {
  Logits logits;
  float* results;
};

/// gradient = (softmax - one_hot(target)) x the row's factor.
struct LossGradient {
  Logits logits;
  const float* log_sum_exps;
  const int64_t* targets;
  const float* factors;
  void* gradient;
};

struct Task : std::variant<Sum, DecideStep, Update, LogSumExp, LossGradient> {
  using variant::variant;
};

}  // namespace deepshard::kernels::gpu
