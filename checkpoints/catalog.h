#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/checkpoints/training_state.h>

namespace deepshard::checkpoints {

/// A parameter or buffer of a live model, as a checkpoint sees it.
struct Entry {
  TensorRecord record;  ///< without the optimizer's part
  at::Tensor tensor;
  std::optional<size_t> param;  ///< its index if a bucket holds it; else it has its own memory
  int part;
  Placement placement;
  bool frozen = false;  ///< a parameter that this engine has never been able to train
};

/// Lists the parameters and buffers that this rank's model has.
std::vector<Entry> catalog(const TrainingState& state);

/// Returns the flattened values of an entry that no bucket holds. What safetensors cannot store is
/// encoded as bytes, which `decode` reads.
at::Tensor encode(const Entry& entry);
at::Tensor decode(const TensorRecord& saved, const at::Tensor& bytes);

at::Tensor bytes_of(std::string_view text);
std::string text_of(const at::Tensor& bytes);

}  // namespace deepshard::checkpoints
