#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/launcher/commands.h>

namespace deepshard::launcher {

/// The chance of each token, from one row of logits, after the temperature, top-k and top-p.
at::Tensor token_chances(const at::Tensor& logits, const GenerateArguments& arguments);

}  // namespace deepshard::launcher
