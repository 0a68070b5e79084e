#pragma once

#include <deepshard/models/architecture.h>
#include <deepshard/storage/safetensors_writer.h>

// A model holds a layer's experts in two stacked parameters, but Hugging Face's files have a matrix
// for each expert and projection. Laid end to end, those matrices are the stack's elements.
namespace deepshard::models {

/// Returns the names of the matrices that make up a stack, in order, or none for any other name.
std::vector<std::string> matrices_of_stack(const DecoderConfig& c, const std::string& name);

/// Replaces each stack by its matrices.
std::vector<storage::LazyTensor> unstack_experts(const DecoderConfig& c,
                                                 std::vector<storage::LazyTensor> tensors);

}  // namespace deepshard::models
