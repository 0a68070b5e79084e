#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/storage/durable.h>

#include <functional>

namespace deepshard::storage {

/// A tensor whose values are produced only when the writer reaches it.
struct LazyTensor {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  std::function<at::Tensor()> make;
  std::function<void()> written{};  ///< if set, called once the writer has copied the values
};

/// Writes a new safetensors file. Throws Error for a type that the format lacks, or for more than
/// `read_safetensors` would read.
WriteResult write_safetensors(const std::filesystem::path& file, std::vector<LazyTensor> tensors);

}  // namespace deepshard::storage
