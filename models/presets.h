#pragma once

#include <deepshard/config_schemas/parsing/document.h>

// These functions return a model's config.json.
namespace deepshard::models {

struct Gpt2Sizes {
  int64_t layers;
  int64_t width;
  int64_t heads;
  int64_t positions;
  int64_t vocabulary;
  double dropout = 0;
};

config::Json gpt2_json(const Gpt2Sizes& sizes);

/// Describes a GPT-2 of the usual proportions with about this many parameters.
config::Json gpt2_like(double parameters);

/// Describes the models that --model knows by name. They have no dropout.
const std::map<std::string, config::Json>& presets();

}  // namespace deepshard::models
