#pragma once

#include <deepshard/checkpoints/reader.h>

namespace deepshard::checkpoints {

/// Writes a save's whole weights and buffers to one safetensors file, holding one at a time. A tied
/// one goes under each of its names. Floating weights get `type`, or else the most precise that the
/// save has. Returns the names of those that the format cannot hold, which are left out.
std::vector<std::string> export_tensors(
    const Reader& save, const std::filesystem::path& file, std::optional<at::ScalarType> type,
    const std::function<std::string(const std::string&)>& rename);

}  // namespace deepshard::checkpoints
