#pragma once

#include <optional>
#include <string>

namespace deepshard::data {

/// The flags that say where the data is and how to read it.
struct DataArguments {
  std::string file;
  std::string format = "auto";
  std::optional<std::string> text_field;
  std::string token_type;
  std::string tokenizer;
  bool byte_tokens = false;
  bool drop_unknown_bytes = false;
};

}  // namespace deepshard::data
