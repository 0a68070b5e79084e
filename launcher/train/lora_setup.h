#pragma once

#include <deepshard/data/prepared_data.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/train/run_record.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {

/// Adds LoRA to the model, if the flags, the `adapter` folder or the `resumed` run call for it.
/// Throws Error if they disagree. `adapter` may be empty, and `resumed` null.
void set_up_lora(const LoraArguments& arguments, const std::string& adapter,
                 const RunRecord* resumed, models::ModelSource& source);

/// Throws Error if the data has added tokens that the model has never learnt, since LoRA leaves
/// their rows frozen.
void refuse_untrained_tokens(const models::ModelSource& source, const data::PreparedData& data);

/// Throws Error unless the weights of the model `name`, which have this `checksum`, are the `base`.
/// `flag` is the way to name others.
void require_base(const RunRecord::Base& base, const std::string& checksum, const std::string& name,
                  std::string_view flag);

}  // namespace deepshard::launcher
