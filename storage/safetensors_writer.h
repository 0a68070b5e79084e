#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/storage/durable.h>

#include <functional>

namespace deepshard::storage {

/// A tensor that is made only when its turn comes.
struct LazyTensor {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  std::function<at::Tensor()> make;
  std::function<void()> written{};
};

/// Throws Error for a type that the format lacks, or for more than `read_safetensors` would read.
WriteResult write_safetensors(const std::filesystem::path& file, std::vector<LazyTensor> tensors);

}  // namespace deepshard::storage
