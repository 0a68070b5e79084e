#pragma once

#include <deepshard/checkpoints/reader.h>

namespace deepshard::checkpoints {

/// Writes a checkpoint's full parameters and buffers to one safetensors file, holding one in memory
/// at a time. A tied tensor is written under each of its names. Floating-point parameters get
/// `type`, or else the most precise type that the checkpoint has. Returns the names of the tensors
/// that were left out because the format cannot store them.
std::vector<std::string> export_tensors(
    const Reader& reader, const std::filesystem::path& file, std::optional<at::ScalarType> type,
    const std::function<std::string(const std::string&)>& rename);

}  // namespace deepshard::checkpoints
