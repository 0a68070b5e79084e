#include <ATen/ops/randint.h>
#include <deepshard/common/hash.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/generators.h>

namespace deepshard::parallel {

ShardRandomness::ShardRandomness(const Group& group, at::Device where) {
  if (group.size() == 1) return;
  const uint64_t seed = mix(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>(), group.rank());
  fork_rng_ = std::make_unique<torch_ext::ForkRngGuard>(seed, where);
}

ShardRandomness::~ShardRandomness() = default;

void align_generators(const Group& group, at::Device where) {
  if (group.size() == 1) return;
  for (const at::Generator& generator : torch_ext::default_generators({&where, 1})) {
    const at::Tensor state = torch_ext::state_of(generator);
    group.broadcast(state, 0, {"the random generator"});
    torch_ext::set_state(generator, state);
  }
}

}  // namespace deepshard::parallel
