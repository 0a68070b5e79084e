#include <ATen/ops/randint.h>
#include <deepshard/device/generators.h>
#include <deepshard/device/operator_watch.h>
#include <deepshard/parallel/random.h>

namespace deepshard::parallel {

ShardRandomness::ShardRandomness(const Group& group, at::Device where) {
  if (group.size() == 1) return;
  uint64_t seed = device::mix(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>(), group.rank());
  const std::vector<at::Generator> generators = device::default_generators({&where, 1});
  shared_states_ = std::make_unique<device::GeneratorGuard>(generators);
  for (at::Generator generator : generators) {
    const std::scoped_lock lock(generator.mutex());
    seed = device::mix(seed, 0);
    generator.set_current_seed(seed);
  }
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
