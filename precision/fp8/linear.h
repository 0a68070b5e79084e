#pragma once

#include <deepshard/precision/fp8/scales.h>

#include <memory>

namespace deepshard::fp8 {

/// The FP8 state of one layer during one pass.
struct Fp8LayerState {
  std::shared_ptr<const Scales> scales;
  int64_t layer;
  bool records;  ///< whether this pass's amaxes go into the history
};

/// Returns `input` times `weight`, with all three matmuls of forward and backward in FP8. The input
/// is saved for backward in one byte per element. The result is undefined for types that LibTorch
/// would not multiply, and for fp64. If `addend` is defined, it is added in fp32.
at::Tensor multiply(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& addend,
                    const Fp8LayerState& state);

}  // namespace deepshard::fp8
