#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace deepshard::storage {

/// A file's tensors by name. They are read-only views of the mapped file, which they keep open.
using Tensors = std::map<std::string, at::Tensor>;

/// Maps a safetensors file. Throws Error, naming the file, unless its header accounts for every
/// byte exactly once.
Tensors read_safetensors(const std::filesystem::path& file);

/// Lets the system reclaim the pages of a tensor from `read_safetensors`. It stays readable.
void release_pages(const at::Tensor& mapped);

/// Reads every file that a Hugging Face `*.safetensors.index.json` names.
Tensors read_sharded_safetensors(const std::filesystem::path& index);

/// Returns the safetensors name of a type, or an empty string if it has none.
std::string_view stored_type_name(at::ScalarType type);

}  // namespace deepshard::storage
