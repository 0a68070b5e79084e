#pragma once

#include <deepshard/common/api.h>

#include <functional>
#include <memory>

namespace deepshard {

/// Registers state outside tensors, such as a counter, that regions read or change. While one
/// lives, every region that begins on its thread takes a snapshot. Its replay runs from that
/// snapshot, and then puts the present state back.
class DEEPSHARD_API ReplayedState {
 public:
  using Restore = std::function<void()>;
  /// Returns a function that makes the state what it is now.
  using Snapshot = std::function<Restore()>;

  explicit ReplayedState(Snapshot snapshot);

 private:
  std::shared_ptr<const Snapshot> snapshot_;
};

}  // namespace deepshard
