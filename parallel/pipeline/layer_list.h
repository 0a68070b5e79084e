#pragma once

#include <deepshard/parallel/pipeline/pipeline.h>

#include <map>

namespace deepshard::pipeline {

/// What passes from one layer to the next.
struct LayerIO {
  Values flow;
  std::map<size_t, at::Tensor> skips{};  ///< by their place in LayerList::skips
};

/// A pipeline's whole list of layers, checked. It knows nothing of stages.
class LayerList {
 public:
  struct Skip {
    size_t stasher;
    size_t popper;
  };

  /// Throws Error.
  explicit LayerList(const Pipeline& pipeline);

  size_t size() const { return layers_.size(); }
  const Layer& operator[](size_t layer) const { return layers_[layer]; }
  const std::vector<Skip>& skips() const { return skips_; }
  const std::vector<size_t>& popped_by(size_t layer) const { return pops_[layer]; }
  /// The first layer with the same module.
  size_t origin_of(size_t layer) const { return origins_[layer]; }
  const std::optional<MicroBatch>& sample() const { return sample_; }
  std::optional<at::Device> device() const { return device_; }
  /// A line for each layer, to compare between ranks.
  std::string describe() const;

  /// Null for a function. Its random values depend only on `seed` and its name.
  std::shared_ptr<torch::nn::Module> make(size_t layer, uint64_t seed) const;
  /// With `targets`, the last layer leaves the loss.
  LayerIO run(size_t layer, torch::nn::Module* module, LayerIO carry,
              const std::optional<Values>& targets) const;

 private:
  void find_origins();

  std::vector<Layer> layers_;
  Call loss_;
  std::optional<MicroBatch> sample_;
  std::optional<at::Device> device_;
  std::optional<at::ScalarType> type_;
  std::vector<Skip> skips_;
  std::vector<std::vector<size_t>> stashes_;  // by layer
  std::vector<std::vector<size_t>> pops_;
  std::vector<size_t> origins_;
};

}  // namespace deepshard::pipeline
