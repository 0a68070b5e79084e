#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/api.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace deepshard {

/// Any other state that the application needs to resume, like DeepSpeed's `client_state`. Each rank
/// has its own.
struct ClientState {
  std::string text{};
  std::map<std::string, at::Tensor> tensors{};  ///< dense and real; they come back on the CPU
};

struct SaveOptions {
  ClientState state{};
  /// The number of this run's newest checkpoints to keep in the folder. Older ones are removed. 0
  /// keeps all.
  int64_t keep = 0;
  /// Whether to remove another run's checkpoints once this one is complete. Otherwise, a folder
  /// that holds them is refused.
  bool overwrite = false;
  /// Marks a checkpoint that only guards against a crash. The last two such checkpoints stay, and
  /// do not count towards `keep`.
  bool temporary = false;
  /// UTF-8 text for the manifest, where it can be read without loading the checkpoint. Only rank
  /// 0's is stored.
  std::string metadata{};
  /// Marks the best checkpoint so far. The run's newest such checkpoint is never removed. An older
  /// one that is also `temporary` is removed at once.
  bool best = false;
  /// If this is not empty, the parameters that were frozen from the start are left out, as with
  /// DeepSpeed's `exclude_frozen_parameters`. The text identifies their values, for instance by a
  /// checksum of the pretrained weights. Only rank 0's is stored.
  std::string base{};
};

struct LoadOptions {
  /// Loads only the parameters and buffers. The engine remains a separate run.
  bool weights_only = false;
  /// Loads everything, but the engine remains a separate run, which cannot save into the other
  /// run's folder.
  bool fork = false;
  /// Identifies the values of the model's frozen parameters. If the checkpoint has left those out,
  /// this must equal its `SaveOptions::base`, and they stay as they are.
  std::string base{};
  /// If this is false, the optimizer keeps the state that it has, and may be of another kind.
  bool optimizer_state = true;
  /// If this is set, it returns the model's name for each name in the checkpoint. Of a tied
  /// tensor's names, those for which it returns an empty string are dropped.
  std::function<std::string(const std::string&)> rename{};
};

/// Describes the checkpoint that Engine::load has loaded.
struct Loaded {
  std::filesystem::path save;
  int64_t step;       ///< the last optimizer step before the checkpoint
  int64_t samples;    ///< trained on by all ranks, by the config's micro-batch size
  ClientState state;  ///< this rank's; on another mesh, rank 0's
};

/// Returns whether a folder is a checkpoint, or holds one.
DEEPSHARD_API bool has_save(const std::filesystem::path& folder);

}  // namespace deepshard
