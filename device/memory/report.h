#pragma once

#include <deepshard/common/api.h>

#include <array>
#include <cstdint>
#include <string>

namespace deepshard {

enum class MemoryKind {
  weights,  ///< trainable parameters
  gradients,
  optimizer,      ///< moments and master weights
  kept_inputs,    ///< checkpointed inputs
  kept_products,  ///< the matmul outputs that selective activation checkpointing saves
};

/// `device` is wherever the model is, a CPU included.
enum class MemoryTier { device, host, disk };

/// The bytes of one kind in one tier, on this rank.
struct MemoryUse {
  int64_t now = 0;
  int64_t peak = 0;      ///< since the engine was created
  int64_t reserved = 0;  ///< by an arena, whether in use or not
};

/// The memory that an engine uses on this rank, by kind and tier.
class DEEPSHARD_API MemoryReport {
 public:
  MemoryUse& operator()(MemoryKind kind, MemoryTier tier = MemoryTier::device) {
    return uses_[static_cast<size_t>(kind)][static_cast<size_t>(tier)];
  }
  const MemoryUse& operator()(MemoryKind kind, MemoryTier tier = MemoryTier::device) const {
    return uses_[static_cast<size_t>(kind)][static_cast<size_t>(tier)];
  }

  /// Returns a table, with a line for each kind and tier that has been used.
  std::string to_string() const;

 private:
  std::array<std::array<MemoryUse, 3>, 5> uses_{};
};

}  // namespace deepshard
