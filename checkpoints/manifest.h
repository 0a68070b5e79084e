#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/shard_spec.h>
#include <deepshard/storage/durable.h>

#include <string>
#include <vector>

// docs/reference/checkpoint-format.md describes these structures.
namespace deepshard::checkpoints {

inline constexpr int64_t kFormatVersion = 3;
inline constexpr const char* kManifestName = "manifest.json";

struct TensorRecord {
  std::vector<std::string> names;
  bool buffer = false;
  std::vector<int64_t> shape;  ///< of the full tensor
  std::vector<int64_t> order;  ///< a part's dimensions as they lie in memory, the slowest first
  int64_t parts = 1;
  int64_t split_dim = 0;
  int64_t split_pieces = 1;
  std::vector<int64_t> split_sections;
  bool encoded = false;  ///< by `encode_tensor`, since safetensors cannot hold it
  bool pickled = false;  ///< as versions 1 and 2 stored such a tensor
  int64_t steps = 0;
  std::vector<std::string> moments;

  const std::string& name() const { return names.front(); }
  /// Returns whether the tensor is stored as bytes, rather than as its elements.
  bool is_opaque() const { return encoded || pickled; }
  ShardSpec split() const { return {{split_dim, split_pieces, false, split_sections}, shape}; }
};

struct FileRecord {
  std::string name;
  int64_t bytes = 0;
  uint32_t crc32c = 0;
};

struct Counters {
  std::string run;  ///< a random name, which a resumed run keeps
  int64_t step = 0;
  int64_t applied = 0;  ///< the steps that were not skipped, which the schedule follows
  int64_t samples = 0;
  double loss_scale = 0;  ///< 0 unless it is dynamic
  int64_t scale_patience = 0;
  int64_t scale_clean_steps = 0;
  double lead = 0;      ///< AdaScale's gains beyond 1, summed
  double variance = 0;  ///< this and `square` are AdaScale's estimates
  double square = 0;

  /// Returns the position in the learning-rate schedule. Rounding in AdaScale's gains does not cost
  /// it a step.
  int64_t position() const { return applied + static_cast<int64_t>(lead + 1e-6); }
};

struct Manifest {
  Counters counters;
  int64_t tensor_ranks = 1;
  int64_t pipeline_stages = 1;
  int64_t sequence_ranks = 1;
  int64_t expert_ranks = 1;
  std::string optimizer;      ///< the family; empty if its state is an opaque archive
  std::vector<double> rates;  ///< the learning rates of the client optimizer's groups
  std::vector<std::string> settings;
  // These four come from SaveOptions.
  bool temporary = false;
  bool best = false;
  std::string base;
  std::string metadata;
  std::vector<FileRecord> files;  ///< by rank
  std::vector<TensorRecord> tensors;

  std::string text() const;
  /// Reads a checkpoint's manifest. Throws an Error that names the file if it is missing, damaged
  /// or of a later version.
  static Manifest read(const std::filesystem::path& checkpoint_dir);
};

/// Collective. Returns the records of all pipeline stages' tensors, without duplicates.
std::vector<TensorRecord> gather_records(const std::vector<TensorRecord>& local,
                                         const Group& stages);

/// Returns the name under which a rank's file stores a range of a tensor's elements.
std::string piece_name(std::string_view kind, int64_t part, int64_t begin, std::string_view tensor);

}  // namespace deepshard::checkpoints
