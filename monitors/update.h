#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace deepshard {

/// The statistics of one optimizer step. They are the same on all ranks.
struct Update {
  int64_t step;                        ///< from 1, including skipped steps
  double loss;                         ///< the mean over the global batch, before the update
  double lr;                           ///< before any group's `lr_scale`
  double grad_norm;                    ///< before clipping
  bool skipped;                        ///< the gradient was not finite, or all counts were 0
  std::optional<double> loss_scale{};  ///< the scale that the step used, with fp16
  std::optional<double> gain{};        ///< AdaScale's, which `lr` includes
  /// The experts' balancing loss, times its coefficient. `loss` includes it.
  std::optional<double> aux_loss{};
  /// For each mixture of experts, by its name, the number of tokens that went to each expert.
  std::map<std::string, std::vector<int64_t>> expert_load{};
};

}  // namespace deepshard
