#pragma once

#include <deepshard/checkpoints/reader.h>
#include <deepshard/storage/safetensors_writer.h>

namespace deepshard::checkpoints {

/// Lists a checkpoint's full tensors under each of their names, for a safetensors file. Opaque
/// tensors are left out. Floating-point parameters get `type`, or else the most precise type that
/// the checkpoint has.
std::vector<storage::LazyTensor> export_tensors(
    const Reader& reader, std::optional<at::ScalarType> type,
    const std::function<std::string(const std::string&)>& rename);

}  // namespace deepshard::checkpoints
