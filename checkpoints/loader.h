#pragma once

#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/checkpoints/reader.h>
#include <deepshard/zero/optim/client_state.h>

namespace deepshard::checkpoints {

/// Puts a save into a live engine, whatever the layout of either.
class Loader {
 public:
  /// Collective. Throws AllRanksError, having changed nothing, if the save is absent or damaged, or
  /// does not fit the model or the optimizer.
  Loader(const std::filesystem::path& path, engine::ShardedModel& shards, const Config& config,
         const LoadOptions& options);

  const Manifest& manifest() const { return reader_->manifest(); }

  /// Collective.
  Loaded apply();

 private:
  void require_same_model(const std::vector<TensorRecord>& of_all_stages) const;
  void require_same_optimizer() const;
  bool has_same_mesh() const;
  const TensorRecord& saved(const Entry& entry) const {
    return *reader_->find(entry.record.name());
  }
  at::Tensor fp8_history(const std::string& param) const;
  void load_bucket(size_t index, const std::vector<const Entry*>& by_param) const;
  void load_own_state(const std::vector<const Entry*>& by_param) const;
  void load_loose(const Entry& entry) const;
  void load_generators() const;

  engine::ShardedModel& shards_;
  const Config& config_;
  const zero::FlatParams& flat_;
  const Mesh& mesh_;
  bool resumes_;
  std::filesystem::path save_;
  std::unique_ptr<Reader> reader_;
  std::unique_ptr<zero::ClientOptimizerState> own_;
  std::vector<Entry> entries_;
};

}  // namespace deepshard::checkpoints
