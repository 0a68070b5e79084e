#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/common/api.h>

#include <memory>

namespace deepshard {
namespace torch_ext {
class ForkRngGuard;
}

namespace parallel {

/// While this guard lives, each rank of a tensor-parallel group draws different random numbers, as
/// sharded activations need. Otherwise they draw the same ones, as replicated activations need. The
/// guard takes its seed from the default generator, so whatever restores that generator, such as a
/// recomputation, reproduces these draws too.
class DEEPSHARD_API ShardRandomness {
 public:
  ShardRandomness(const Group& group, at::Device where);
  ~ShardRandomness();
  ShardRandomness(const ShardRandomness&) = delete;
  ShardRandomness& operator=(const ShardRandomness&) = delete;

 private:
  std::unique_ptr<torch_ext::ForkRngGuard> fork_rng_;
};

/// Collective. Copies the state of rank 0's default generators, for the CPU and the device, to all
/// ranks.
void align_generators(const Group& group, at::Device where);

}  // namespace parallel
}  // namespace deepshard
