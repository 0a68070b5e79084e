#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace deepshard::launcher {

/// The description of a run that `train` stores in each checkpoint, as the client state's text.
struct RunRecord {
  static constexpr const char* kPlugin = "plug-in";  ///< as a model_type
  /// The prefix for the names of files that rank 0 stores among the client state's tensors.
  static constexpr const char* kFile = "file/";

  nlohmann::json model;  ///< the model's config.json
  nlohmann::json data;   ///< everything that determines the sample order
  int64_t bad_steps = 0;

  std::string text() const;
  /// Returns nullopt if another application wrote the text.
  static std::optional<RunRecord> parse(const std::string& text);

  /// Throws Error unless this run's model matches that of `saved`, so that it can resume.
  void require_model_of(const RunRecord& saved, const std::string& path) const;
  /// Throws Error unless this run has the same data and sample order as `saved`.
  void require_data_of(const RunRecord& saved, const std::string& path) const;
};

}  // namespace deepshard::launcher
