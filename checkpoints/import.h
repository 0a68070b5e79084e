#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/checkpoints/options.h>

namespace deepshard::checkpoints {

/// A whole tensor of another engine's checkpoint.
struct ImportedTensor {
  TensorRecord record;  ///< its names, shape, steps and moments, and whether it is a buffer
  at::ScalarType type;
  /// Returns the "value", or a moment. It is called once for each, when that is written.
  std::function<at::Tensor(const std::string& kind)> read;
};

/// Starts a new run's folder with a checkpoint of these tensors, as one rank would have written it,
/// and returns the checkpoint's path. `manifest` has the counters and the optimizer's family.
std::filesystem::path import_tensors(const std::filesystem::path& folder, Manifest manifest,
                                     const std::vector<ImportedTensor>& tensors,
                                     const ClientState& state);

/// Returns whether `import_tensors` wrote the checkpoint.
bool is_imported(const Manifest& manifest);

}  // namespace deepshard::checkpoints
