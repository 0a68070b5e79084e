#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/llama_config.h>

namespace deepshard::models {

/// Describes Llama's layers, with their usual initialization. `ranks` split the heads, the inner
/// width and the vocabulary.
DecoderSpec decoder_spec(const LlamaConfig& config, const Group& ranks);

}  // namespace deepshard::models
