#pragma once

#include <cstdint>
#include <optional>

namespace deepshard {

/// What one update did. It is the same on all ranks.
struct Update {
  int64_t step;                        ///< from 1, skipped updates included
  double loss;                         ///< the mean over the global batch, before the update
  double lr;                           ///< before any group's `lr_scale`
  double grad_norm;                    ///< before clipping
  bool skipped;                        ///< the gradient was not finite, or all counts were 0
  std::optional<double> loss_scale{};  ///< the one that it used, with fp16
  std::optional<double> gain{};        ///< AdaScale's, which `lr` includes
};

}  // namespace deepshard
