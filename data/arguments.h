#pragma once

#include <optional>
#include <string>
#include <vector>

namespace deepshard::data {

/// The flags that say where the data is and how to read it.
struct DataArguments {
  std::vector<std::string> files;
  std::string format = "auto";
  std::optional<std::string> text_field;
  std::string token_type;
  std::string tokenizer;
  bool byte_tokens = false;
  bool drop_unknown_bytes = false;
  // Only `deepshard prepare` reads these.
  std::string chat_template;  ///< a file, or "none"
  std::optional<std::string> eos_token;
  bool skip_bad_records = false;

  /// Returns the first file, for the readers that take only one.
  std::string file() const { return files.empty() ? "" : files.front(); }
};

}  // namespace deepshard::data
