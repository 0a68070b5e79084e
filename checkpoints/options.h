#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/api.h>

#include <filesystem>
#include <map>
#include <string>

namespace deepshard {

/// Whatever else the program needs to go on. Each rank has its own.
struct ClientState {
  std::string text{};
  std::map<std::string, at::Tensor> tensors{};  ///< dense and real; they come back on the CPU
};

struct SaveOptions {
  ClientState state{};
  /// Remove all but the last so many of this run's saves in the folder. 0 keeps all.
  int64_t keep = 0;
  /// Remove another run's saves once this one is whole, rather than refuse the folder.
  bool overwrite = false;
  /// It only guards against a crash. The last two such saves stay, and do not count towards `keep`.
  bool temporary = false;
  /// Rank 0's UTF-8 text for the manifest, where it can be read without loading the save.
  std::string metadata{};
};

struct LoadOptions {
  /// Take only the weights and buffers. The engine remains a run of its own.
  bool weights_only = false;
  /// Take everything, but remain a run of its own, which cannot save among the other's saves.
  bool fork = false;
};

struct Loaded {
  std::filesystem::path save;
  int64_t step;       ///< of the last update before it
  int64_t samples;    ///< that all ranks together had trained on, by the config's micro-batch size
  ClientState state;  ///< this rank's; on another mesh, rank 0's
};

/// Whether a folder is a save, or holds one.
DEEPSHARD_API bool has_save(const std::filesystem::path& folder);

}  // namespace deepshard
