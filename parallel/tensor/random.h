#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/common/api.h>

#include <memory>

namespace deepshard {
namespace torch_ext {
class ForkRngGuard;
}

namespace parallel {

/// The ranks of a tensor group draw alike, as replicated activations need. While one of these
/// lives, each draws differently, as split ones need. It takes its seed from the default generator,
/// so whatever restores that, such as recompute, restores these draws too.
class DEEPSHARD_API ShardRandomness {
 public:
  ShardRandomness(const Group& group, at::Device where);
  ~ShardRandomness();
  ShardRandomness(const ShardRandomness&) = delete;
  ShardRandomness& operator=(const ShardRandomness&) = delete;

 private:
  std::unique_ptr<torch_ext::ForkRngGuard> own_;
};

/// Collective. Gives the default generators of the CPU and the device the state of rank 0's.
void align_generators(const Group& group, at::Device where);

}  // namespace parallel
}  // namespace deepshard
