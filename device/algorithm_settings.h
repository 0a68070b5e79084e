#pragma once

#include <memory>

namespace deepshard::device {

/// Returns a token. While any such token lives, all of the process's LibTorch work uses only
/// deterministic algorithms, and no TF32.
std::shared_ptr<const void> require_determinism();

/// While the result lives, a GPU's fp32 matmuls and convolutions use TF32, unless determinism is
/// required.
std::shared_ptr<const void> allow_tf32();

}  // namespace deepshard::device
