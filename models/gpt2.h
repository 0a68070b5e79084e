#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/gpt2_config.h>

namespace deepshard::models {

/// GPT-2, with its usual random weights. `ranks` split the heads, the inner width and the
/// vocabulary.
DecoderSpec decoder_spec(const Gpt2Config& config, const Group& ranks);

}  // namespace deepshard::models
