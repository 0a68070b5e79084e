#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace deepshard::device {

/// Hands out blocks of one large allocation. While that is too small it adds others, and
/// `consolidate` later replaces them all by one. Blocks may be released on any thread.
class Pool {
 public:
  /// Blocks start at multiples of this many bytes.
  static constexpr int64_t kAlignment = 64;

  struct Block {
    at::Tensor bytes;  ///< undefined if `allocate` gives none, and only offsets are managed
    int64_t offset;
  };

  /// `allocate` may give more than it is asked for.
  explicit Pool(std::function<at::Tensor(int64_t bytes)> allocate);

  /// Returns the bytes that a block of this size takes up, after alignment.
  static int64_t room_for(int64_t bytes);

  /// Adds an allocation.
  void grow(int64_t bytes);
  std::shared_ptr<const Block> take(int64_t bytes);

  /// Whether there are several allocations, and no block is in use.
  bool can_consolidate() const;
  void consolidate();

  int64_t reserved() const;
  /// Returns how far into the allocations blocks have ever reached.
  int64_t reach() const;

 private:
  struct Chunk;

  std::function<at::Tensor(int64_t)> allocate_;
  std::vector<std::shared_ptr<Chunk>> chunks_;
};

}  // namespace deepshard::device
