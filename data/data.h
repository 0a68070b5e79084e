#pragma once

#include <deepshard/engine/engine.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/samplers/base.h>

namespace deepshard {

/// Options for dividing a dataset among the ranks. They must be the same on all ranks.
struct DataOptions {
  bool shuffle = true;  ///< reshuffle in each epoch
  uint64_t seed = 0;
  /// Resume after this many samples, counted over all ranks, as in `Loaded::samples`.
  int64_t start = 0;
  size_t workers = 0;  ///< threads that load ahead
  /// Drop the samples that would not fill an epoch's last optimizer step. The default is the
  /// config's `dataloader_drop_last`.
  std::optional<bool> drop_last{};
};

/// Picks this rank's micro-batches, like PyTorch's DistributedSampler. An epoch has every sample
/// once. All ranks get equally many micro-batches and no empty one, so the last ones of an epoch
/// may be shorter. Each `reset` starts the next epoch.
class DEEPSHARD_API RankSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Throws Error if a rank would get no sample.
  RankSampler(size_t samples, const Engine& engine, const DataOptions& options = {});

  void reset(std::optional<size_t> new_size = std::nullopt) override;
  /// Returns the indices of the next micro-batch, or nothing at the end of the epoch. Throws Error
  /// unless `batch_size` is the config's micro-batch size.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  /// In a round, each rank gets one micro-batch. The rounds of the tail share its samples evenly.
  struct Epoch {
    int64_t full_rounds;
    int64_t tail_rounds;
    int64_t rounds() const { return full_rounds + tail_rounds; }
  };
  Epoch plan() const;
  int64_t round_size() const { return ranks_ * batch_.micro; }

  int64_t samples_;
  BatchSizes batch_;
  int64_t rank_;
  int64_t ranks_;
  DataOptions options_;
  int64_t position_;  // among the samples of all epochs and ranks, as if every round were full
  std::optional<int64_t> epoch_;  // once it has begun
};

/// Makes a torch::data loader for this rank's share of a dataset that every rank has. Each loop
/// over it is one epoch.
template <class Dataset>
auto make_data_loader(Dataset dataset, const Engine& engine, const DataOptions& options = {}) {
  RankSampler sampler(dataset.size().value_or(0), engine, options);
  return torch::data::make_data_loader(
      std::move(dataset), std::move(sampler),
      torch::data::DataLoaderOptions(engine.config().batch.micro).workers(options.workers));
}

}  // namespace deepshard
