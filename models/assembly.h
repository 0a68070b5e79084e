#pragma once

#include <ATen/ops/randint.h>
#include <deepshard/parallel/pipeline/pipeline.h>
#include <deepshard/parallel/tensor/vocabulary.h>
#include <deepshard/torch_ext/generators.h>

// A family's layers make either one module or a pipeline, with the same names and values.
namespace deepshard::models {

/// Makes layers from the random values that they would get in a pipeline.
class LayerSeeds {
 public:
  template <class Make>
  auto make(const std::string& name, const Make& layer) const {
    const torch_ext::ForkRngGuard draws(torch_ext::seed_for(seed_, name), at::kCPU);
    return layer();
  }

 private:
  uint64_t seed_ = at::randint(INT64_MAX, {}, at::kLong).item<int64_t>();
};

class PipelineBuilder {
 public:
  /// Is given each layer that has been made, to load its weights.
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

/// A pipeline's last layer: the loss if it gets targets, and else the logits. Its states are
/// [samples, length, width].
at::Tensor run_head(parallel::VocabularyImpl& head,
                    const std::vector<at::Tensor>& states_and_targets);

}  // namespace deepshard::models
