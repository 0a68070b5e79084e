#pragma once

#include <deepshard/tests/support/files.h>

namespace deepshard::testing {

/// A small Llama with random weights, saved by Transformers in shards, with a tokenizer.
inline std::string small_llama() { return source_file("tests/pretrained/llama"); }

/// What Hugging Face's libraries made of it; see tests/pretrained/record.py.
inline Json recorded_llama() {
  return Json::parse(read_file(source_file("tests/pretrained/expected.json")));
}

}  // namespace deepshard::testing
