#include <deepshard/activation/recompute/region.h>
#include <deepshard/common/fail.h>
#include <deepshard/model_view/module_view.h>
#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>

#include <algorithm>
#include <unordered_set>

namespace deepshard::activation {
namespace {

using torch_ext::SavedTensorHooksGuard;

std::vector<at::Device> devices_of(const CheckpointedCall& call, const CheckpointScope* scope) {
  std::vector<at::Device> devices;
  if (scope != nullptr) devices.push_back(scope->store()->device());
  for (const at::Tensor& tensor : call.tensors) {
    if (tensor.defined()) devices.push_back(tensor.device());
  }
  return devices;
}

/// A region that has captures, or names no module, may use any module in a mode that it has just
/// been given.
std::shared_ptr<PassModes> pass_modes_for(const CheckpointedCall& call, CheckpointScope* scope) {
  if (scope == nullptr || call.has_captures || (call.modules.empty() && !call.other_modes))
    return nullptr;
  return scope->pass_modes();
}

std::vector<RecomputeState::Modes> modes_for(const CheckpointedCall& call, CheckpointScope* scope,
                                             const PassModes* pass) {
  const RecomputeState::Modes own = call.other_modes ? call.other_modes : modes_of(call.modules);
  if (scope == nullptr) return {own};
  return {pass != nullptr ? pass->snapshot() : scope->modes(), own};
}

}  // namespace

CheckpointedRegion::CheckpointedRegion(std::string name, CheckpointedCall call,
                                       CheckpointScope* scope)
    : call_(std::move(call.recompute)),
      store_(scope != nullptr ? scope->store() : nullptr),
      model_(scope != nullptr ? scope->model() : nullptr),
      context_(devices_of(call, scope)),
      pass_modes_(pass_modes_for(call, scope)),
      snapshots_(modes_for(call, scope, pass_modes_.get())),
      in_place_(scope == nullptr || scope->is_keeping()) {
  trace_.region = std::move(name);
  std::unordered_map<torch_ext::TensorId, size_t> seen;
  for (const at::Tensor& tensor : call.tensors) {
    std::optional<size_t>& slot = slots_.emplace_back();
    if (!tensor.defined()) continue;
    const auto [place, added] = seen.try_emplace(torch_ext::tensor_id(tensor), arguments_.size());
    slot = place->second;
    if (!added) continue;
    arguments_.push_back(tensor);
    forward_values_.push_back(tensor.tensor_data());
    trace_.arguments.emplace_back(tensor);
  }
}

void CheckpointedRegion::apply_choice(Planner::Choice choice, bool offloads) {
  may_offload_ = choice.mode == Mode::offload;
  offloads_ = offloads;
  entry_ = std::move(choice.entry);
}

torch_ext::UnpackHook CheckpointedRegion::save(const at::Tensor& tensor,
                                               const std::shared_ptr<void>& owner) {
  // The tensor is held until the forward pass ends, in case the region differentiates through
  // itself.
  const auto saved = saved_.add(tensor);
  return [region = shared_from_this(), saved, owner] { return region->fetch(saved); };
}

void CheckpointedRegion::drop_saved(const torch_ext::PackHook* outer) {
  if (saved_.empty()) return;
  if (outer != nullptr) {
    std::vector<torch_ext::UnpackHook> unpacks;
    unpacks.reserve(forward_values_.size());
    for (const at::Tensor& value : forward_values_) unpacks.push_back((*outer)(value));
    if (torch_ext::current_pass().keeps_saved_tensors) return;
    fetch_inputs_ = [this, unpacks = std::move(unpacks)] {
      std::vector<at::Tensor> values(unpacks.size());
      for (size_t i = 0; i < values.size(); ++i) {
        if (!trace_.is_written(i)) values[i] = unpacks[i]();
      }
      return values;
    };
    return saved_.drop();
  }
  const int64_t saved = entry_ ? saved_bytes() : 0;
  std::vector<Input> inputs = take_inputs();
  const int64_t moved = entry_ ? store_->movable_bytes(inputs) : 0;
  fetch_inputs_ = in_place_ ? keep_in_place(std::move(inputs)) : store_->keep(inputs, may_offload_);
  saved_.drop();
  if (entry_) entry_->begin_lifetime(offloads_ ? moved : 0, saved + moved);
}

/// Returns the bytes that a direct call would hold for backward, and that the region does not.
int64_t CheckpointedRegion::saved_bytes() const {
  std::unordered_set<torch_ext::StorageId> counted;
  for (const auto* tensors : {&trace_.arguments, &trace_.outside}) {
    for (const OpTrace::TensorRef& recorded : *tensors) {
      if (const auto& view = recorded.location.view())
        counted.insert(torch_ext::storage_id(view->storage));
    }
  }
  int64_t bytes = 0;
  for (const auto& weak : saved_.all()) {
    const auto saved = weak.lock();
    if (!saved || saved->tensor.device() != store_->device()) continue;
    if (!torch_ext::has_plain_storage(saved->tensor)) {
      bytes += saved->elements * saved->tensor.element_size();
    } else if (const c10::Storage& storage = saved->tensor.storage();
               counted.insert(torch_ext::storage_id(storage)).second) {
      bytes += static_cast<int64_t>(storage.nbytes());
    }
  }
  return std::max<int64_t>(bytes - matmuls_.bytes() - head_.bytes(), 0);
}

void CheckpointedRegion::drop_for(std::function<void()> rebuild) {
  if (torch_ext::current_pass().keeps_saved_tensors) return;
  rebuild_ = std::move(rebuild);
  saved_.drop();
}

/// For an argument that the region has edited, the input is the copy of its storage.
std::vector<Input> CheckpointedRegion::take_inputs() {
  std::vector<Input> inputs(forward_values_.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const OpTrace::TensorRef& recorded = trace_.arguments[i];
    const at::Tensor& value = forward_values_[i];
    if (trace_.is_written(i)) {
      inputs[i].tensor = std::move(trace_.copies.at(torch_ext::storage_id(value)).bytes);
    } else {
      const bool is_param = torch_ext::has_plain_storage(value) &&
                            precision::is_parameter(torch_ext::storage_id(value));
      inputs[i] = {value,
                   is_param || (recorded.requires_grad && recorded.leaf) ||
                       torch_ext::is_sharded(value) ||
                       precision::LinearOverride::is_overridden(value),
                   trace_.addresses_storage};
    }
  }
  return inputs;
}

void CheckpointedRegion::release_arguments() {
  arguments_.clear();
  forward_values_.clear();
}

at::Tensor CheckpointedRegion::fetch(const std::shared_ptr<SavedTensors::Saved>& saved) {
  // LibTorch skips this check when saved-tensor hooks are installed.
  if (saved->stamp.edited()) {
    trace_.refuse("a tensor that backward needs has been edited in place; edit a clone instead");
  }
  const std::scoped_lock lock(mutex_);
  const torch_ext::BackwardState backward = torch_ext::BackwardState::current();
  saved_.begin_use(backward.node);
  if (!saved->tensor.defined()) rebuild_ ? rebuild_() : recompute();
  if (backward.keeps_graph && (fetch_inputs_ || rebuild_)) saved_.drop_after_use(saved);
  return saved->tensor;
}

void CheckpointedRegion::recompute() {
  const torch_ext::NoDispatchGuard no_dispatch;
  Boundary boundary(store(), trace_.region, Boundary::recomputation);
  if (entry_) entry_->begin_recompute(torch_ext::BackwardState::current().keeps_graph);
  MutatedInputCopies originals(trace_);
  saved_.refill(run_again(restore_arguments(originals), originals));
  if (entry_) entry_->end_recompute();
  const auto time = boundary.leave();
  if (store_) store_->log().count_recompute(time);
}

void CheckpointedRegion::recompute_on(std::vector<at::Tensor> arguments, bool refill) {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < arguments.size(); ++i)
    arguments[i] = torch_ext::detached_alias(arguments[i], trace_.arguments[i].requires_grad, true);
  MutatedInputCopies originals(trace_);
  std::vector<at::Tensor> values = run_again(arguments, originals);
  if (refill) saved_.refill(std::move(values));
}

void CheckpointedRegion::run_with(const std::function<void()>& work) const {
  MutatedInputCopies originals(trace_);
  run_in_forward_state([&] {
    RecomputeChecker unchecked(trace_, {}, originals, {});
    unchecked.end();
    const torch_ext::DispatchModeGuard mode_guard(unchecked);
    work();
  });
}

void CheckpointedRegion::run_in_forward_state(const std::function<void()>& work) const {
  const bool only_own = pass_modes_ && pass_modes_->are_unchanged();
  context_.run_with(
      [&] { (only_own ? snapshots_.without_first_modes() : snapshots_).run_with(work); });
}

std::vector<at::Tensor> CheckpointedRegion::run_again(std::span<const at::Tensor> arguments,
                                                      MutatedInputCopies& originals) {
  std::vector<at::Tensor> values;
  const size_t hooks = trace_.hook_count();
  run_in_forward_state([&] {
    RecomputeChecker checker(trace_, arguments, originals, context_.generators());
    values = run_until_all_are_saved(arguments, checker);
  });
  if (trace_.hook_count() > hooks) {
    trace_.refuse(
        "it calls register_hook on a parameter or another tensor from outside, so the "
        "recomputation has added the hook again, and it would run twice; register it outside the "
        "region");
  }
  return values;
}

std::vector<at::Tensor> CheckpointedRegion::restore_arguments(MutatedInputCopies& originals) {
  std::vector<at::Tensor> arguments = fetch_inputs_();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const OpTrace::TensorRef& recorded = trace_.arguments[i];
    if (trace_.is_written(i)) {
      if (arguments[i].defined())
        originals.supply(*trace_.copy_of(recorded.location), arguments[i]);
    } else if (recorded.was_edited(arguments[i])) {
      trace_.refuse(
          "an argument was edited in place before backward, so the region cannot be recomputed; "
          "edit a clone instead");
    }
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const OpTrace::TensorRef& recorded = trace_.arguments[i];
    arguments[i] = torch_ext::detached_alias(
        trace_.is_written(i) ? originals.at(recorded.location) : arguments[i],
        recorded.requires_grad, recorded.leaf || !trace_.is_written(i));
  }
  return arguments;
}

std::vector<at::Tensor> CheckpointedRegion::run_until_all_are_saved(
    std::span<const at::Tensor> arguments, RecomputeChecker& checker) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(slots_.size());
  for (const std::optional<size_t> slot : slots_)
    tensors.push_back(slot ? arguments[*slot] : at::Tensor());

  // A tensor that the region assigns to a member leads into this pass's graph, which reaches
  // nothing.
  const auto running = std::make_shared<bool>(true);
  const auto require_running = [pass = std::weak_ptr(running), name = trace_.region] {
    if (pass.expired())
      fail(
          "checkpoint of {}: backward has reached a tensor that the recomputation assigned to a "
          "member or a capture; return it from the region instead",
          name);
  };
  for (const at::Tensor& argument : arguments) {
    if (argument.requires_grad())
      argument.register_hook([require_running](const at::Tensor&) { require_running(); });
  }

  std::vector<at::Tensor> values;
  SavedMatmuls matmuls = matmuls_.take();
  // A backward pass inside the region has edited what the head has saved.
  if (trace_.differentiates) head_.take();
  SavedMatmuls head = head_.take();
  try {
    const SavedTensorHooksGuard saving([&](const at::Tensor& tensor) -> torch_ext::UnpackHook {
      const at::Tensor value = tensor.tensor_data();
      if (!checker.is_stopping()) {
        values.push_back(value);
        if (values.size() == saved_.size() && fetch_inputs_) checker.stop_soon();
      }
      return [value, require_running] {
        require_running();
        return at::Tensor(value);
      };
    });
    const torch_ext::DispatchModeGuard reusing(torch_ext::DispatchLevel::matmul,
                                               matmuls.empty() ? nullptr : &matmuls);
    const torch_ext::ContextGuard inner([&](torch_ext::ExecutionContext& context) {
      context.pass.keeps_saved_tensors = trace_.differentiates;
      context.pass.head_mode = &head;
    });
    const torch_ext::DispatchModeGuard mode_guard(checker);
    call_(tensors);
  } catch (const RecomputeChecker::Done&) {  // NOLINT(bugprone-empty-catch): the usual way out
  } catch (const std::exception&) {
    if (!checker.has_stopped()) throw;  // otherwise it is SavedTensorBackend::unwind's
  }

  if (!saved_.match(values)) {
    trace_.refuse(
        fmt::format("the recomputation differs from the forward pass: it saved {} tensors for "
                    "backward against {}, or other shapes; take the same path both times",
                    values.size(), saved_.size()));
  }
  return values;
}

}  // namespace deepshard::activation
