#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/checkpoints/training_state.h>

namespace deepshard::checkpoints {

/// One of a live model's tensors, as a save sees it.
struct Entry {
  TensorRecord record;  ///< without the optimizer's part
  at::Tensor tensor;
  std::optional<size_t> param;  ///< if a bucket holds it; else it has memory of its own
  int part;
};

std::vector<Entry> catalog(const TrainingState& state);

/// A tensor with memory of its own, flat. What safetensors cannot hold is pickled.
at::Tensor encode(const Entry& entry);
at::Tensor unpickle(const at::Tensor& bytes);

at::Tensor bytes_of(std::string_view text);
std::string text_of(const at::Tensor& bytes);

}  // namespace deepshard::checkpoints
