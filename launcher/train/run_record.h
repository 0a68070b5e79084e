#pragma once

#include <deepshard/checkpoints/reader.h>

#include <nlohmann/json.hpp>

namespace deepshard::launcher {

/// The description of a run that `train` stores in each checkpoint, as the client state's text.
struct RunRecord {
  static constexpr const char* kPlugin = "plug-in";  ///< as a model_type
  /// The prefix for the names of files that rank 0 stores among the client state's tensors.
  static constexpr const char* kFile = "file/";

  /// The pretrained weights that a checkpoint of LoRA leaves out.
  struct Base {
    std::string name;  ///< on the Hub, or else the folder
    std::string folder;
    std::string checksum;
  };
  struct Best {
    double loss;
    int64_t step;
    std::string data;  ///< identifies the held-out samples

    bool operator==(const Best&) const = default;
  };

  nlohmann::json model;  ///< the model's config.json
  nlohmann::json data;   ///< everything that determines the sample order
  int64_t bad_steps = 0;
  nlohmann::json lora{};              ///< its adapter_config.json, or null
  Base base{};                        ///< empty unless the checkpoint leaves it out
  std::optional<int64_t> position{};  ///< in the sample order
  std::optional<Best> best{};

  std::string text() const;
  /// Returns nullopt if another application wrote the checkpoint.
  static std::optional<RunRecord> of(const checkpoints::Reader& checkpoint);

  /// Returns whether the run's samples are prepared examples.
  bool has_examples() const { return data.contains("examples"); }

  /// Throws Error unless this run's model matches that of `saved`, so that it can resume.
  void require_model_of(const RunRecord& saved, const std::string& path) const;
  /// Throws Error unless this run has the same data and sample order as `saved`.
  void require_data_of(const RunRecord& saved, const std::string& path) const;
};

/// Returns the checkpoint that the folder's newest names as the best, if it is still there.
std::optional<std::filesystem::path> find_best(const std::filesystem::path& folder);

}  // namespace deepshard::launcher
