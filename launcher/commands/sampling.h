#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/launcher/commands.h>

namespace deepshard::launcher {

/// Returns the probability of each token, given one row of logits, after applying the temperature,
/// top-k and top-p.
at::Tensor token_probabilities(const at::Tensor& logits, const GenerateArguments& arguments);

}  // namespace deepshard::launcher
