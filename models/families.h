#pragma once

#include <deepshard/models/decoder_config.h>

namespace deepshard::models {

/// Reads the Hugging Face config.json that `file` names, as Transformers would. Throws Error,
/// naming any field whose effect the decoder lacks.
DecoderConfig read_family(const std::string& file, const config::Json& given);

}  // namespace deepshard::models
