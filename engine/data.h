#pragma once

#include <deepshard/engine/engine.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/samplers/base.h>

namespace deepshard {

/// How a dataset is dealt out. It must be the same on all ranks.
struct DataOptions {
  bool shuffle = true;  ///< anew in each epoch
  uint64_t seed = 0;
  /// Go on after so many samples of all ranks together, as in `Loaded::samples`.
  int64_t start = 0;
  size_t workers = 0;  ///< threads that load ahead
};

/// Picks this rank's micro-batches. All ranks get equally many, and an update's samples do not
/// depend on their number. An epoch leaves out what would not fill its last update. Each `reset`
/// starts the next epoch.
class DEEPSHARD_API RankSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Throws Error if `samples` would not fill one update.
  RankSampler(size_t samples, const Engine& engine, const DataOptions& options = {});

  void reset(std::optional<size_t> new_size = std::nullopt) override;
  /// Throws Error unless `batch_size` is the config's micro-batch size.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  int64_t epoch_length() const;

  int64_t samples_;
  BatchSizes batch_;
  int64_t rank_;
  int64_t ranks_;
  DataOptions options_;
  int64_t position_;              // among the samples of all epochs and ranks
  std::optional<int64_t> epoch_;  // once it has begun
};

/// A torch::data loader of this rank's share of a dataset that every rank has. Each loop over it is
/// one epoch.
template <class Dataset>
auto make_data_loader(Dataset dataset, const Engine& engine, const DataOptions& options = {}) {
  RankSampler sampler(dataset.size().value_or(0), engine, options);
  return torch::data::make_data_loader(
      std::move(dataset), std::move(sampler),
      torch::data::DataLoaderOptions(engine.config().batch.micro).workers(options.workers));
}

}  // namespace deepshard
