#pragma once

#include <memory>

namespace deepshard::device {

/// Returns a token. While any such token lives, all of the process's LibTorch work uses only
/// deterministic algorithms, and no TF32.
std::shared_ptr<const void> require_determinism();

}  // namespace deepshard::device
