#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard {

/// Delayed scaling's state for one weight, in fp32 on the CPU. The three rows are for its layer's
/// input, the weight, and the gradient of its result without the loss scale.
struct Fp8Scales {
  at::Tensor scales;   ///< [3], for the next step; 0 where there is no history yet
  at::Tensor history;  ///< [3, amax_history_len]: each step's largest magnitude, the newest first
};

}  // namespace deepshard
