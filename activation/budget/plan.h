#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

// The arithmetic of a memory budget. It knows no tensors and no ranks.
namespace deepshard::activation {

/// From the leanest to the fastest. An offloaded region is recomputed from inputs that have left
/// the device. Where they have no place to go, that is the same as `recompute`.
enum class Mode { offload, recompute, keep };

/// A region's name and its place in a forward pass, mixed.
using RegionKey = uint64_t;

/// One run of a region in the leanest mode, and what the other modes would have held meanwhile.
struct RegionLifetime {
  RegionKey region;
  size_t first;  ///< the first stretch of the timeline after its first pass
  size_t end;    ///< the first that no longer needs it
  int64_t to_recompute;
  int64_t to_keep;  ///< in all, not on top of the former
};

/// Some training, cut into stretches.
struct MemoryTimeline {
  std::vector<int64_t> peaks;
  std::vector<RegionLifetime> lifetimes;
};

/// What keeping a region would take and give.
struct KeepCandidate {
  RegionKey region;
  int64_t bytes;
  int64_t nanoseconds;
};

struct Plan {
  std::map<RegionKey, Mode> modes;  ///< the others are offloaded
  int64_t peak = 0;
  int64_t nanoseconds = 0;  ///< that it saves

  Mode mode_of(RegionKey region) const;
};

/// Whether all ranks pass true.
using Vote = std::function<bool(bool)>;

/// Saves as much time as it can while no stretch exceeds `room` on any rank. All must pass the same
/// offers. Of equal ones the later is taken, since it is held for less long.
Plan choose_plan(const MemoryTimeline& timeline, std::span<const KeepCandidate> candidates,
                 int64_t room, const Vote& unanimous);

}  // namespace deepshard::activation
