#pragma once

#include <deepshard/models/language_model.h>
#include <deepshard/models/llama_config.h>

namespace deepshard::models {

/// With random weights, named as in Hugging Face's files but for the prefix "model.".
std::shared_ptr<LanguageModel> make_llama(const LlamaConfig& config,
                                          const Group& tensor_group = {});

}  // namespace deepshard::models
