#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/llama_config.h>

namespace deepshard::models {

/// Llama, with its usual random weights. `ranks` split the heads, the inner width and the
/// vocabulary.
DecoderSpec decoder_spec(const LlamaConfig& config, const Group& ranks);

}  // namespace deepshard::models
