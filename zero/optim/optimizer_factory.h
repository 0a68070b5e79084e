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

/// Creates an optimizer for some tensors, which stand for the parameters of those names and have as
/// many dimensions. The factory is called several times, and must depend on nothing else about the
/// tensors.
using OptimizerFactory =
    std::function<std::shared_ptr<torch::optim::Optimizer>(const NamedTensors&)>;

}  // namespace deepshard
