#pragma once

#include <deepshard/common/api.h>

#include <functional>
#include <memory>

namespace deepshard {

/// Registers non-tensor state, such as a counter, that checkpointed regions read or change. While
/// one is alive, every region that begins on its thread takes a snapshot. The region's
/// recomputation starts from that snapshot, and restores the current state afterwards.
class DEEPSHARD_API ReplayedState {
 public:
  using Restore = std::function<void()>;
  /// Returns a function that restores the state to what it is now.
  using Snapshot = std::function<Restore()>;

  explicit ReplayedState(Snapshot snapshot);

 private:
  std::shared_ptr<const Snapshot> snapshot_;
};

}  // namespace deepshard
