#include <ATen/autocast_mode.h>
#include <deepshard/device/context_snapshot.h>
#include <deepshard/device/generators.h>

namespace deepshard::device {

ContextSnapshot::ContextSnapshot(std::span<const at::Device> devices)
    : generators_(default_generators(devices)) {
  for (const at::Generator& generator : generators_) states_.push_back(state_of(generator));
}

void ContextSnapshot::run_with(const std::function<void()>& work) const {
  const at::ThreadLocalStateGuard thread(thread_);
  const CpuOptionsGuard cpu_options(cpu_options_);
  const DeferredAssertsGuard checks(checks_);
  const LinearScope linears(linears_);
  const NoAutocastCacheGuard casts;
  const GeneratorGuard present(generators_);
  for (size_t i = 0; i < generators_.size(); ++i) set_state(generators_[i], states_[i]);
  work();
}

NoAutocastCacheGuard::NoAutocastCacheGuard()
    : cached_before_(at::autocast::is_autocast_cache_enabled()) {
  at::autocast::set_autocast_cache_enabled(false);
}

NoAutocastCacheGuard::~NoAutocastCacheGuard() {
  at::autocast::set_autocast_cache_enabled(cached_before_);
}

void clear_autocast_cache() { at::autocast::clear_cache(); }

}  // namespace deepshard::device
