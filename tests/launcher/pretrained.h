#pragma once

#include <deepshard/tests/support/files.h>

namespace deepshard::testing {

/// A small Llama with random weights, saved by Transformers in shards, with a tokenizer.
inline std::string small_llama() { return source_file("tests/pretrained/llama"); }

/// A small model of each family, and adapters for some; see tests/pretrained/record_fine_tuning.py.
inline std::string family_file(const std::string& name) {
  return source_file("tests/pretrained/families/" + name);
}
/// A small chat model with an adapter and conversations, from the same script.
inline std::string chat_file(const std::string& name) {
  return source_file("tests/pretrained/chat/" + name);
}

/// What Hugging Face's libraries made of it; see tests/pretrained/record.py.
inline Json recorded_llama() {
  return Json::parse(read_file(source_file("tests/pretrained/expected.json")));
}

}  // namespace deepshard::testing
