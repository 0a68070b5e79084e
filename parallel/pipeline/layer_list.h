#pragma once

#include <deepshard/parallel/pipeline/pipeline.h>

#include <map>

namespace deepshard::pipeline {

/// The tensors that pass from one layer to the next.
struct LayerIO {
  Values flow;                           ///< the previous layer's results, without the stashed ones
  std::map<size_t, at::Tensor> skips{};  ///< by their index in LayerList::skips
};

/// The validated list of all of a pipeline's layers. It knows nothing about stages.
class LayerList {
 public:
  /// A skip connection, given by the layers that stash and pop its tensor.
  struct Skip {
    size_t stasher;
    size_t popper;
  };

  /// Throws Error if the pipeline is not a valid list of layers.
  explicit LayerList(const Pipeline& pipeline);

  size_t size() const { return layers_.size(); }
  const Layer& operator[](size_t layer) const { return layers_[layer]; }
  const std::vector<Skip>& skips() const { return skips_; }
  const std::vector<size_t>& popped_by(size_t layer) const { return pops_[layer]; }
  /// Returns the first layer that uses the same module as `layer`.
  size_t origin_of(size_t layer) const { return origins_[layer]; }
  const std::optional<MicroBatch>& sample() const { return sample_; }
  std::optional<at::Device> device() const { return device_; }
  /// Returns one line for each layer, to compare between ranks.
  std::string describe() const;

  /// Builds the layer's module, or returns null for a function. Its initial weights depend only on
  /// `seed` and its name.
  std::shared_ptr<torch::nn::Module> make(size_t layer, uint64_t seed) const;
  /// Runs one layer. With `targets`, the last layer's result is the loss.
  LayerIO run(size_t layer, torch::nn::Module* module, LayerIO io,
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
