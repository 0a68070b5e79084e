#pragma once

#include <deepshard/models/assembly.h>
#include <deepshard/models/language_model.h>
#include <deepshard/models/llama_config.h>

namespace deepshard::models {

/// With random weights, named as in Hugging Face's files but for the prefix "model.".
std::shared_ptr<LanguageModel> make_llama(const LlamaConfig& config,
                                          const Group& tensor_group = {});

/// Likewise, as a pipeline.
void assemble(const LlamaConfig& c, const Group& ranks, PipelineBuilder& layers);

}  // namespace deepshard::models
