#include <ATen/ops/randint.h>
#include <deepshard/device/dispatch_mode.h>
#include <deepshard/device/generators.h>
#include <deepshard/parallel/random.h>

namespace deepshard::parallel {

ShardRandomness::ShardRandomness(const Group& group, at::Device where) {
  if (group.size() == 1) return;
  const uint64_t seed =
      device::mix(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>(), group.rank());
  own_ = std::make_unique<device::ForkRngGuard>(seed, where);
}

ShardRandomness::~ShardRandomness() = default;

void align_generators(const Group& group, at::Device where) {
  if (group.size() == 1) return;
  for (const at::Generator& generator : device::default_generators({&where, 1})) {
    const at::Tensor state = device::state_of(generator);
    group.broadcast(state, 0, {"the random generator"});
    device::set_state(generator, state);
  }
}

}  // namespace deepshard::parallel
