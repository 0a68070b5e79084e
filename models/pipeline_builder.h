#pragma once

#include <ATen/ops/randint.h>
#include <deepshard/parallel/pipeline/pipeline.h>
#include <deepshard/parallel/tensor/vocabulary.h>
#include <deepshard/torch_ext/generators.h>

namespace deepshard::models {

/// Adds layers to a Pipeline, with the costs by which its stages are balanced.
class PipelineBuilder {
 public:
  /// A callback that receives each layer once it is made, to load its weights.
  using Finish = std::function<void(const std::string& name, torch::nn::Module& layer)>;

  PipelineBuilder(std::vector<double> costs, Finish finish)
      : costs_(std::move(costs)), finish_(std::move(finish)) {}

  template <class Make, class Function = pipeline::Forward>
  void add(const std::string& name, const Make& make, Function call = {}) {
    const auto finished = [name, make, finish = finish_] {
      auto layer = make();
      finish(name, *layer);
      return layer;
    };
    pipeline_->add(name, finished, std::move(call), {.cost = costs_.at(names_.size())});
    names_.push_back(name);
  }

  const std::shared_ptr<Pipeline>& pipeline() const { return pipeline_; }
  const std::vector<std::string>& names() const { return names_; }

 private:
  std::vector<double> costs_;
  Finish finish_;
  std::shared_ptr<Pipeline> pipeline_ = std::make_shared<Pipeline>();
  std::vector<std::string> names_;
};

}  // namespace deepshard::models
