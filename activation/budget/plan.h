#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

// This file has the arithmetic of a memory budget. It deals with neither tensors nor ranks.
namespace deepshard::activation {

/// Says how a checkpointed region runs, in order from the least memory to the fastest. An offloaded
/// region is recomputed from inputs that were moved off the device. If there is nowhere to move
/// them, that is the same as `recompute`.
enum class Mode { offload, recompute, keep };

/// Identifies a region by a hash of its name and its position in the forward pass.
using RegionKey = uint64_t;

/// Describes one run of a region in the minimum-memory mode, and the bytes that the other modes
/// would have held meanwhile.
struct RegionLifetime {
  RegionKey region;
  size_t first;  ///< the first interval of the timeline after its forward pass
  size_t end;    ///< the first that no longer needs it
  int64_t to_recompute;
  int64_t to_keep;  ///< in total, not on top of `to_recompute`
};

/// Divides a period of training into intervals, and gives the peak memory of each.
struct MemoryTimeline {
  std::vector<int64_t> peaks;
  std::vector<RegionLifetime> lifetimes;
};

/// Gives the memory that keeping a region's activations would cost, and the time that it would
/// save.
struct KeepCandidate {
  RegionKey region;
  int64_t bytes;
  int64_t nanoseconds;
};

struct Plan {
  std::map<RegionKey, Mode> modes;  ///< the others are offloaded
  int64_t peak = 0;
  int64_t nanoseconds = 0;  ///< the time that the plan saves

  Mode mode_of(RegionKey region) const;
};

/// Returns whether all ranks have passed true.
using Vote = std::function<bool(bool)>;

/// Returns the plan that saves as much time as it can while no interval exceeds `room` on any rank.
/// All ranks must pass the same candidates. Of two equal candidates the later one is taken, since
/// its activations are held for a shorter time.
Plan choose_plan(const MemoryTimeline& timeline, std::span<const KeepCandidate> candidates,
                 int64_t room, const Vote& unanimous);

}  // namespace deepshard::activation
