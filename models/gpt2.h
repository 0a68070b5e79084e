#pragma once

#include <deepshard/models/gpt2_config.h>
#include <deepshard/models/language_model.h>

#include <memory>

namespace deepshard::models {

/// GPT-2 with its usual random weights, whose names and shapes are Hugging Face's.
std::shared_ptr<LanguageModel> make_gpt2(const Gpt2Config& config);

}  // namespace deepshard::models
