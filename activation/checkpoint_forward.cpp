#include <c10/util/Type.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/recompute/forward_guard.h>

namespace deepshard::activation {
namespace {

std::string region_name(const CheckpointOptions& options, const CheckpointedCall& call) {
  if (!options.name.empty()) return options.name;
  return call.modules.empty() ? c10::demangle(call.callable->name()) : call.modules.front()->name();
}

int64_t elements_of(const CheckpointedCall& call) {
  int64_t elements = 0;
  for (const at::Tensor& tensor : call.tensors) elements += tensor.defined() ? tensor.numel() : 0;
  return elements;
}

}  // namespace

class CheckpointForward::State {
 public:
  State(const CheckpointOptions& options, CheckpointedCall call)
      : outer_(torch_ext::current_pass().pack_hook) {
    CheckpointScope* scope = outer_ == nullptr ? CheckpointScope::current() : nullptr;
    const bool selective = options.selective.value_or(scope != nullptr && !scope->is_keeping() &&
                                                      scope->store()->config().selective);
    {
      const torch_ext::NoDispatchGuard no_dispatch;
      std::string name = region_name(options, call);
      std::optional<Planner::Choice> choice;
      if (scope != nullptr && !scope->is_keeping()) {
        scope->count_region();
        if (Planner* planner = scope->planner())
          choice = planner->choose(scope->regions(), name, elements_of(call));
        name = fmt::format("{} (region {})", name, scope->regions());
      }
      if (choice && choice->mode == Mode::keep) {
        scope->store()->skip_region();
        scope->set_keeping(true);
        keeping_scope_ = scope;
        return;
      }
      region_ = std::make_shared<CheckpointedRegion>(std::move(name), std::move(call), scope);
      if (choice) region_->apply_choice(std::move(*choice), scope->planner()->offloads());
      boundary_.emplace(region_->store(), region_->trace().region, Boundary::forward);
    }
    guard_.emplace(*region_, selective);
  }

  /// If the forward pass has thrown, the tensors that escaped from it keep what they saved.
  ~State() {
    guard_.reset();
    if (region_) region_->release_arguments();
    if (keeping_scope_ != nullptr) keeping_scope_->set_keeping(false);
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void finish() {
    if (!region_) return;
    guard_.reset();
    const torch_ext::NoDispatchGuard no_dispatch;
    region_->drop_saved(outer_);
    if (boundary_) boundary_->leave();
  }

 private:
  const torch_ext::PackHook* outer_;
  CheckpointScope* keeping_scope_ = nullptr;  // set instead of the region, for a direct call
  std::shared_ptr<CheckpointedRegion> region_;
  std::optional<Boundary> boundary_;
  std::optional<ForwardGuard> guard_;
};

CheckpointForward::CheckpointForward(const CheckpointOptions& options, CheckpointedCall call)
    : state_(std::make_unique<State>(options, std::move(call))) {}

CheckpointForward::~CheckpointForward() = default;

void CheckpointForward::finish() { state_->finish(); }

bool should_recompute() {
  return at::GradMode::is_enabled() && torch_ext::ExecutionContext::current().checkpointing;
}

std::optional<int64_t> configured_regions() {
  // A recomputation runs outside the engine's scope, so the code inside a region must not depend on
  // that scope.
  const CheckpointScope* scope =
      torch_ext::current_pass().pack_hook == nullptr ? CheckpointScope::current() : nullptr;
  const int64_t regions =
      scope == nullptr || scope->is_keeping() ? 0 : scope->store()->config().regions;
  return regions > 0 ? std::optional(regions) : std::nullopt;
}

}  // namespace deepshard::activation
