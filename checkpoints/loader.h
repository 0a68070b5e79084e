#pragma once

#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/checkpoints/reader.h>

namespace deepshard::checkpoints {

/// Loads a checkpoint into a live engine, whatever the layout of either.
class Loader {
 public:
  /// Collective. Opens and checks the checkpoint, and changes nothing. Throws AllRanksError if it
  /// is missing or damaged, or does not fit the model or the optimizer.
  Loader(const std::filesystem::path& path, const TrainingState& state, const LoadOptions& options);

  const Manifest& manifest() const { return reader_->manifest(); }

  /// Returns, for each parameter, whether the checkpoint has optimizer state for it. Such a
  /// parameter that is frozen now needs memory for that state before `apply`.
  std::vector<bool> trained_params() const;
  /// Collective. Fills this rank's shards, and passes the features' state to `load_features`, which
  /// must make no collective call. The caller then all-gathers the parameters.
  Loaded apply(const std::function<void(const LoadedState&)>& load_features);

 private:
  void require_same_model(const std::vector<TensorRecord>& of_all_stages) const;
  void require_same_optimizer() const;
  bool has_same_mesh() const;
  bool is_left_out(const Entry& entry) const;
  const TensorRecord& saved(const Entry& entry) const {
    return *reader_->find(entry.record.name());
  }
  at::Tensor stage_tensor(const std::string& name) const;
  void load_bucket(size_t index, const std::vector<const Entry*>& by_param) const;
  void load_optimizer(const std::vector<const Entry*>& by_param) const;
  void load_unbucketed(const Entry& entry) const;
  void load_generators() const;

  TrainingState state_;
  const zero::FlatParams& flat_;
  const Mesh& mesh_;
  bool resumes_;
  bool loads_optimizer_;
  std::filesystem::path checkpoint_dir_;
  std::unique_ptr<Reader> reader_;
  std::vector<Entry> entries_;
};

}  // namespace deepshard::checkpoints
