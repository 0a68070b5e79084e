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

/// gradient = (softmax - one_hot(target)) x the row's factor. With `target_factors`, it is instead
/// softmax x the row's factor + one_hot(target) x the row's target factor.
struct LossGradient {
  Logits logits;
  const float* log_sum_exps;
  const int64_t* targets;
  const float* factors;
  void* gradient;
  const float* target_factors = nullptr;
};

/// The contiguous rows that an RMSNorm normalizes, of which each gets one block.
struct NormRows {
  Type type;
  int64_t width;
  const void* x;
  const void* weight;
  bool adds_one;    ///< to the weight
  float* inverses;  ///< by row: 1 over the root of the mean square
};

/// out = norm(x). With a residual, sum = x + residual, and out = norm(sum).
struct Normalize {
  NormRows rows;
  float epsilon;
  const void* residual;  ///< or null
  void* sum;
  void* out;
};

struct NormInputGradient {
  NormRows rows;
  const void* gradient;
  const void* addend;  ///< or null
  void* out;
};

/// A block sums the weight's gradient over `kRows` rows, for one column in each thread.
struct NormWeightGradient {
  static constexpr int64_t kRows = 64;

  NormRows rows;
  int64_t row_count;
  const void* gradient;
  float* sums;  ///< one row for each `kRows` rows
};

/// Applies rotary positions. Each token gets one block, and its heads are adjacent in `out`.
struct Rotate {
  Type type;
  int64_t length;
  int heads;
  int size;
  const void* x;
  int64_t sample_stride;
  int64_t head_stride;
  int64_t token_stride;
  const void* cosines;
  const void* sines;
  int64_t table_stride;  ///< between samples
  bool transposed;
  void* out;
};

/// A matrix whose rows are contiguous.
struct Strided {
  const void* values;
  int64_t stride;
};

/// out = activation(x) x up. With a gradient, `out` and `of_up` receive those of `x` and `up`.
/// Each row gets blocks_for(width) blocks.
struct Gated {
  Type type;
  bool is_silu;  ///< or else GELU's tanh form
  int64_t width;
  Strided x;
  Strided up;
  Strided gradient;  ///< its values may be null
  void* out;
  void* of_up;
};

/// Dense values, in the order of their memory.
struct Values {
  const void* values;
  Type type;
  int64_t count;
};

struct Amax {
  Values input;
  float* amaxes;  ///< by block
};

/// Chooses a tensor's FP8 scale as fp8::Scales::convert describes, in one block.
struct Fp8Scale {
  const float* amaxes;
  int64_t count;
  const float* limit;
  const float* delayed;  ///< the history's scale, or null
  float* seen;           ///< or null
  float carried;
  float most_scaled;  ///< a delayed scale must not take the amax beyond this,
  float most_waste;   ///< nor be smaller than the best scale by more than this factor
  float* scale;
  float* factor;
};

struct Fp8Cast {
  Values input;
  const float* scale;
  bool is_e5m2;  ///< or else e4m3
  uint8_t* out;
};

struct Task
    : std::variant<Sum, DecideStep, Update, LogSumExp, LossGradient, Normalize, NormInputGradient,
                   NormWeightGradient, Rotate, Gated, Amax, Fp8Scale, Fp8Cast> {
  using variant::variant;
};

}  // namespace deepshard::kernels::gpu
