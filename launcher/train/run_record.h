#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace deepshard::launcher {

/// What `train` keeps in a save, as its program's text.
struct RunRecord {
  static constexpr const char* kPlugin = "plug-in";  ///< as a model_type
  /// Before the name of a file that rank 0 keeps among its tensors.
  static constexpr const char* kFile = "file/";

  nlohmann::json model;  ///< its config.json
  nlohmann::json data;   ///< whatever decides which sample comes when
  int64_t bad_updates = 0;

  std::string text() const;
  /// Nothing for another program's text.
  static std::optional<RunRecord> parse(const std::string& text);

  /// These throw Error unless this run can go on where `saved` stopped.
  void require_model_of(const RunRecord& saved, const std::string& save) const;
  void require_data_of(const RunRecord& saved, const std::string& save) const;
};

}  // namespace deepshard::launcher
