#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <functional>
#include <memory>
#include <string>

namespace torch::optim {
class Optimizer;
}

namespace deepshard {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// Makes an optimizer for some tensors, which stand for the weights of those names and have as many
/// dimensions. It is called several times, and must depend on nothing else about them.
using OptimizerFactory =
    std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors&)>;

}  // namespace deepshard
