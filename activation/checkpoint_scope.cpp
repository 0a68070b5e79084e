#include <deepshard/activation/checkpoint_scope.h>
#include <fmt/format.h>

namespace deepshard::activation {

CheckpointScope::CheckpointScope(std::shared_ptr<ActivationStore> store,
                                 std::shared_ptr<const ModelView> model, Planner* planner)
    : store_(std::move(store)),
      model_(std::move(model)),
      planner_(planner),
      context_(
          [&](torch_ext::ExecutionContext& context) { context.pass.checkpoint_scope = this; }) {}

CheckpointScope::~CheckpointScope() { store_->end_forward(); }

CheckpointScope* CheckpointScope::current() { return torch_ext::current_pass().checkpoint_scope; }

/// Regions share one list, or a deep model would be listed once for each of its layers.
RecomputeState::Modes CheckpointScope::modes() {
  return modes_ = modes_ ? modes_->present() : model_->modes();
}

const std::shared_ptr<PassModes>& CheckpointScope::pass_modes() {
  if (!pass_modes_) pass_modes_ = std::make_shared<PassModes>(modes());
  return pass_modes_;
}

Boundary::Boundary(ActivationStore* store, std::string_view region, Pass pass)
    : store_(store),
      region_(region),
      pass_(pass),
      span_(TraceEvent::Kind::compute, pass == forward ? "first pass" : "replay", 0, region) {
  synchronize();
  start_ = std::chrono::steady_clock::now();
}

std::chrono::duration<double> Boundary::leave() {
  synchronize();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start_;
  if (store_ != nullptr && store_->config().profile)
    store_->log().add(fmt::format("{}: {} {:.2f} ms", region_,
                                  pass_ == forward ? "forward" : "recomputation", time.count()));
  return time;
}

void Boundary::synchronize() const {
  // Without synchronizing, a profile would show only how long the work took to queue.
  if (store_ != nullptr && (store_->config().synchronize || store_->config().profile)) {
    device::synchronize(store_->device());
  }
}

}  // namespace deepshard::activation
