#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/tokenizer/json.h>

namespace deepshard::data {

config::Json parse_json(std::string_view text) {
  // The parser's own callback would make large objects take quadratic time.
  size_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++i;
    if (!in_string && (c == '[' || c == '{') && ++depth > config::kMaxDepth)
      fail("it is nested more than {} deep", config::kMaxDepth);
    if (!in_string && (c == ']' || c == '}') && depth > 0) --depth;
  }
  try {
    return config::Json::parse(text);
  } catch (const config::Json::exception& fault) {
    const std::string_view message = fault.what();
    fail("it is not JSON: {}", printable(std::string(message.substr(message.find(']') + 2, 160))));
  }
}

}  // namespace deepshard::data
