#pragma once

#include <deepshard/precision/fp8/scales.h>

#include <memory>

namespace deepshard::fp8 {

/// One layer, in one pass.
struct Fp8LayerState {
  std::shared_ptr<const Scales> scales;
  int64_t layer;
  bool records;
};

/// `input` times `weight`, with all three products of forward and backward in 8 bits. For backward,
/// the input is kept in one byte per element. Undefined for types that LibTorch would not multiply,
/// and for fp64.
at::Tensor multiply(const at::Tensor& input, const at::Tensor& weight, const Fp8LayerState& site);

}  // namespace deepshard::fp8
