#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/models/assembly.h>
#include <deepshard/models/gpt2_config.h>
#include <deepshard/models/language_model.h>

#include <memory>

namespace deepshard::models {

/// GPT-2 with its usual random weights, whose names and shapes are Hugging Face's. The ranks of
/// `tensor_group` split the heads, the inner width and the vocabulary.
std::shared_ptr<LanguageModel> make_gpt2(const Gpt2Config& config, const Group& tensor_group = {});

/// Likewise, as a pipeline.
void assemble(const Gpt2Config& c, const Group& ranks, PipelineBuilder& layers);

}  // namespace deepshard::models
