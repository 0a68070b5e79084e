#include <ATen/autocast_mode.h>
#include <deepshard/device/ambient_state.h>
#include <deepshard/device/generators.h>

namespace deepshard::device {

AmbientState::AmbientState(std::span<const at::Device> devices)
    : generators_(default_generators(devices)) {
  for (const at::Generator& generator : generators_) states_.push_back(state_of(generator));
}

void AmbientState::revisit(const std::function<void()>& work) const {
  const at::ThreadLocalStateGuard thread(thread_);
  const TuningScope tuning(tuning_);
  const LateCheckScope checks(checks_);
  const LinearScope linears(linears_);
  const FreshCasts casts;
  const GeneratorGuard present(generators_);
  for (size_t i = 0; i < generators_.size(); ++i) set_state(generators_[i], states_[i]);
  work();
}

FreshCasts::FreshCasts() : cached_before_(at::autocast::is_autocast_cache_enabled()) {
  at::autocast::set_autocast_cache_enabled(false);
}

FreshCasts::~FreshCasts() { at::autocast::set_autocast_cache_enabled(cached_before_); }

void forget_casts() { at::autocast::clear_cache(); }

}  // namespace deepshard::device
