#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace deepshard::checkpoints {

/// Returns a tensor as MessagePack. Unlike safetensors, that holds complex, sparse and quantized
/// tensors too. docs/reference/checkpoint-format.md describes it.
std::string encode_tensor(const at::Tensor& tensor);

/// Returns the tensor, on the CPU. Throws Error if the bytes do not describe a valid one.
at::Tensor decode_tensor(std::string_view bytes);

}  // namespace deepshard::checkpoints
