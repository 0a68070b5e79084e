#pragma once

#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/checkpoints/reader.h>

namespace deepshard::checkpoints {

/// Puts a save into a live engine, whatever the layout of either.
class Loader {
 public:
  /// Collective. Throws AllRanksError, having changed nothing, if the save is absent or damaged, or
  /// does not fit the model or the optimizer.
  Loader(const std::filesystem::path& path, const TrainingState& state, const LoadOptions& options);

  const Manifest& manifest() const { return reader_->manifest(); }

  /// By parameter: whether the checkpoint has optimizer state for it. One that is frozen now needs
  /// room for that state before `apply`.
  std::vector<bool> trained_params() const;
  /// Collective. Fills this rank's shards, and hands `load_features` the rest, which must make no
  /// collective call. The caller then all-gathers the parameters.
  Loaded apply(const std::function<void(const LoadedState&)>& load_features);

 private:
  void require_same_model(const std::vector<TensorRecord>& of_all_stages) const;
  void require_same_optimizer() const;
  bool has_same_mesh() const;
  const TensorRecord& saved(const Entry& entry) const {
    return *reader_->find(entry.record.name());
  }
  at::Tensor stage_tensor(const std::string& name) const;
  void load_bucket(size_t index, const std::vector<const Entry*>& by_param) const;
  void load_optimizer(const std::vector<const Entry*>& by_param) const;
  void load_loose(const Entry& entry) const;
  void load_generators() const;

  TrainingState state_;
  const zero::FlatParams& flat_;
  const Mesh& mesh_;
  bool resumes_;
  std::filesystem::path save_;
  std::unique_ptr<Reader> reader_;
  std::vector<Entry> entries_;
};

}  // namespace deepshard::checkpoints
