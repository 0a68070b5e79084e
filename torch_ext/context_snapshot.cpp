#include <deepshard/torch_ext/autocast.h>
#include <deepshard/torch_ext/context_snapshot.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/threads.h>

namespace deepshard::torch_ext {

ContextSnapshot::ContextSnapshot(std::span<const at::Device> devices)
    : generators_(default_generators(devices)) {
  for (const at::Generator& generator : generators_) states_.push_back(state_of(generator));
}

void ContextSnapshot::run_with(const std::function<void()>& work) const {
  const std::shared_ptr<DispatchMode> parameter_mode = ExecutionContext::current().parameter_mode;
  const at::ThreadLocalStateGuard captured(thread_);
  const ContextGuard new_pass([&](ExecutionContext& context) {
    context.pass = {std::this_thread::get_id()};
    // Where the parameters are now changes no result, and only the current pass knows it.
    context.parameter_mode = parameter_mode;
    if (context.linear_backward_id != backward_id_) context.linear_mode = nullptr;
    context.linear_backward_id = BackwardState::current().id;
  });
  const NumThreadsGuard threads(current_cpu_options().threads);
  const NoAutocastCacheGuard casts;
  const GeneratorGuard restore_generators(generators_);
  for (size_t i = 0; i < generators_.size(); ++i) set_state(generators_[i], states_[i]);
  work();
}

}  // namespace deepshard::torch_ext
