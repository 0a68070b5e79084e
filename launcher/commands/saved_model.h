#pragma once

#include <deepshard/data/tokenizer_files.h>
#include <deepshard/launcher/prepare/python_process.h>
#include <deepshard/launcher/train/run_record.h>
#include <deepshard/models/architecture.h>

#include <cmath>

namespace deepshard::launcher {

/// Returns `path` if it is a checkpoint. In a run's folder, it returns the one with the lowest
/// held-out loss if `best` or the run's --load-best asks for that, and otherwise the newest.
std::filesystem::path choose_checkpoint(const std::filesystem::path& path, bool best);

/// The architecture and the tokenizer in a checkpoint that `train` wrote for a built-in model.
struct SavedModel {
  /// Returns nullopt for a checkpoint of a plug-in or of another application.
  static std::optional<SavedModel> of(const checkpoints::Reader& reader, const std::string& name);

  /// Returns the weights that the checkpoint leaves out, if any, by the parameters' names. They
  /// come from the model that `given` names, or else from where the run had them. Throws Error
  /// unless they match the checkpoint's checksum.
  storage::Tensors open_base(const std::string& given, std::string_view flag,
                             PythonProcess& python) const;

  models::Architecture architecture;  ///< without LoRA
  data::TokenizerFiles tokenizer;
  std::optional<models::LoraConfig> lora;
  RunRecord::Base base;
};

/// A model's parameters with its adapter, if it has one, merged into them in fp32. Each is computed
/// when it is asked for.
class MergedWeights {
 public:
  /// `reader` must outlive this object.
  MergedWeights(const SavedModel& model, const checkpoints::Reader& reader, storage::Tensors base);

  const std::map<std::string, std::vector<int64_t>>& shapes() const { return shapes_; }
  /// Returns a parameter in the given type.
  at::Tensor get(const std::string& name, at::ScalarType type = at::kFloat);
  /// Returns the norm of the rounding errors in `get`, relative to that of the adapter's change. It
  /// is 1 if the rounding has restored the base weights.
  double rounding_error() const { return changes_ > 0 ? std::sqrt(errors_ / changes_) : 0; }

 private:
  at::Tensor stored(const std::string& name) const;

  const checkpoints::Reader& reader_;
  storage::Tensors base_;
  double scale_;
  bool transposed_;
  std::map<std::string, std::vector<int64_t>> shapes_;
  double changes_ = 0;  // as sums of squares, over the adapted weights
  double errors_ = 0;
};

}  // namespace deepshard::launcher
