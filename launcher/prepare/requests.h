#pragma once

#include <deepshard/data/arguments.h>
#include <deepshard/launcher/prepare/python_process.h>
#include <deepshard/models/architecture.h>

// These functions decide whether an input needs the Python program, and ask it for that input.
namespace deepshard::launcher {

/// Each part of a model includes those before it.
enum class ModelPart { config, tokenizer, weights };

/// Returns the local folder of a model that is named on the Hugging Face Hub, after fetching what
/// is missing. Any other name is returned as it is.
std::string locate_model(const std::string& name, ModelPart part, PythonProcess& python);
std::string locate_adapter(const std::string& name, PythonProcess& python);

/// Returns the tokenizer's files that the flags select for a model.
data::TokenizerFiles tokenizer_files(const std::string& model,
                                     const data::DataArguments& arguments);

/// Returns whether data::Tokenizer gives the tokens that Transformers would.
bool is_native_tokenizer(const data::TokenizerFiles& files, const models::Architecture& model);

/// Prepares the data, and returns its folder, which is `output` or else one in the cache.
std::string prepare_data(const data::DataArguments& arguments, const models::Architecture& model,
                         const data::TokenizerFiles& files, const std::string& output,
                         PythonProcess& python);

}  // namespace deepshard::launcher
