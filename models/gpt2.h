#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/gpt2_config.h>

namespace deepshard::models {

/// Describes GPT-2's layers, with their usual initialization. `ranks` split the heads, the inner
/// width and the vocabulary.
DecoderSpec decoder_spec(const Gpt2Config& config, const Group& ranks);

}  // namespace deepshard::models
