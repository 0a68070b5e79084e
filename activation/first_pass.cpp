#include <c10/util/Type.h>
#include <deepshard/activation/first_pass.h>
#include <deepshard/activation/recording.h>

namespace deepshard::activation {
namespace {

thread_local int direct_call_scopes = 0;

std::string region_name(const CheckpointOptions& options, const RegionCall& call,
                        const StoreScope* engine) {
  std::string name = options.name;
  if (name.empty()) {
    name =
        call.modules.empty() ? c10::demangle(call.callable->name()) : call.modules.front()->name();
  }
  return engine == nullptr ? name : fmt::format("{} (region {})", name, engine->regions() + 1);
}

}  // namespace

class FirstPass::State {
 public:
  State(const CheckpointOptions& options, RegionCall call)
      : outer_(device::SavedTensorScope::active()) {
    StoreScope* engine = outer_ == nullptr ? StoreScope::current() : nullptr;
    const bool selective =
        options.selective.value_or(engine != nullptr && engine->store()->config().selective);
    {
      const device::Unwatched unwatched;
      std::string name = region_name(options, call, engine);
      region_ = std::make_shared<Region>(std::move(name), std::move(call), engine);
      boundary_.emplace(region_->store(), region_->tape().region, "first pass");
    }
    if (engine != nullptr) engine->count_region();
    recording_.emplace(*region_, selective);
  }

  /// If the pass has thrown, tensors that escaped from it keep what they saved.
  ~State() {
    recording_.reset();
    region_->release_arguments();
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void finish() {
    recording_.reset();
    const device::Unwatched unwatched;
    region_->drop_saved(outer_);
    if (boundary_) boundary_->leave();
  }

 private:
  const device::SavedTensorScope::Pack* outer_;
  std::shared_ptr<Region> region_;
  std::optional<Boundary> boundary_;
  std::optional<Recording> recording_;
};

FirstPass::FirstPass(const CheckpointOptions& options, RegionCall call)
    : state_(std::make_unique<State>(options, std::move(call))) {}

FirstPass::~FirstPass() = default;

void FirstPass::finish() { state_->finish(); }

bool should_recompute() { return at::GradMode::is_enabled() && direct_call_scopes == 0; }

DirectCalls::DirectCalls() { ++direct_call_scopes; }

DirectCalls::~DirectCalls() { --direct_call_scopes; }

std::optional<int64_t> configured_regions() {
  // A replay runs outside the engine's scope, so a region's own code must not depend on it.
  const StoreScope* engine =
      device::SavedTensorScope::active() == nullptr ? StoreScope::current() : nullptr;
  const int64_t regions = engine == nullptr ? 0 : engine->store()->config().regions;
  return regions > 0 ? std::optional(regions) : std::nullopt;
}

}  // namespace deepshard::activation
