#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/generators.h>

#include <algorithm>

namespace deepshard::torch_ext {

std::vector<at::Generator> default_generators(std::span<const at::Device> devices) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  for (const at::Device device : devices) {
    if (device.is_meta()) continue;
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    if (std::ranges::count(generators, generator) == 0) generators.push_back(generator);
  }
  return generators;
}

at::Tensor state_of(at::Generator generator) {
  const NoDispatchGuard no_dispatch;
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state(at::Generator generator, const at::Tensor& state) {
  const NoDispatchGuard no_dispatch;
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

void seed_generators(uint64_t seed, at::Device where) {
  for (at::Generator generator : default_generators({&where, 1})) {
    const std::scoped_lock lock(generator.mutex());
    seed = mix(seed, 0);
    generator.set_current_seed(seed);
  }
}

uint64_t seed_for(uint64_t seed, std::string_view name) {
  for (const char character : name) seed = mix(seed, static_cast<unsigned char>(character));
  return seed;
}

void edit_twister(const at::Generator& generator,
                  c10::function_ref<void(std::span<uint32_t> words, int64_t& used)> advance) {
  auto* const source = generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod state = engine.data();
  // `left_` is one more than the number of unused words.
  int64_t used = std::ssize(state.state_) + 1 - state.left_;
  advance(state.state_, used);
  state.next_ = static_cast<uint32_t>(used);
  state.left_ = static_cast<int>(std::ssize(state.state_) + 1 - used);
  engine.set_data(state);
  source->set_engine(engine);
}

GeneratorGuard::GeneratorGuard(std::span<const at::Generator> generators) {
  for (const at::Generator& generator : generators) {
    states_.emplace_back(generator, state_of(generator));
  }
}

GeneratorGuard::~GeneratorGuard() {
  for (const auto& [generator, state] : states_) set_state(generator, state);
}

}  // namespace deepshard::torch_ext
