#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/activation/recompute/forward_guard.h>
#include <deepshard/activation/reversible/context.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/autocast.h>

namespace deepshard::reversible {
namespace {

State unpacked(const std::vector<torch_ext::UnpackHook>& kept) {
  State state;
  for (const auto& unpack : kept) state.push_back(unpack());
  return state;
}

at::Tensor with_layout(const at::Tensor& values, const torch_ext::Geometry& shape) {
  if (values.sizes() != shape.sizes)
    fail("a reversible block's inverse gives another shape than its input had");
  if (values.strides() == shape.strides && values.scalar_type() == shape.type) return values;
  return at::empty_strided(shape.sizes, shape.strides, values.options().dtype(shape.type))
      .copy_(values);
}

at::Tensor dense(const at::Tensor& values) {
  if (!values.defined() || !values.is_floating_point() || !torch_ext::has_plain_storage(values))
    fail("reversible blocks take and return a dense tensor of floats");
  return values.is_non_overlapping_and_dense() ? values : values.contiguous();
}

}  // namespace

ReversibleContext::ReversibleContext(const ReversibleSequence& sequence)
    : error_(sequence.options_.max_drift, sequence.drift_) {}

at::Tensor ReversibleContext::run_forward(const ReversibleSequence& sequence,
                                          const at::Tensor& input) {
  const auto context = std::make_shared<ReversibleContext>(sequence);
  // The state's tensors are in the graph, which owns the context, so holding them would form a
  // cycle.
  const auto clear_state = c10::make_scope_exit([&] { context->state_.clear(); });
  context->state_ = {dense(input)};
  context->type_ = input.scalar_type();
  const int64_t period = sequence.options_.keep_every;
  for (int64_t i = 0; i < std::ssize(sequence.blocks_); ++i) {
    const Block& block = sequence.blocks_[i];
    const bool keeps = period > 0 && i % period == 0;
    if (const auto* coupling = block.is_coupling ? block.forward.module->as<Coupling>() : nullptr) {
      context->regroup(coupling->dim_);
      context->add_half(*coupling, 0, fmt::format("reversible block {}, branch f", i), keeps);
      context->add_half(*coupling, 1, fmt::format("reversible block {}, branch g", i), false);
    } else {
      context->regroup(std::nullopt);
      context->add_module(block, fmt::format("reversible block {}", i), keeps);
    }
  }
  if (context->is_needed_) context->end_ = context->keep(context->state_);
  return joined(context->state_, context->dim_.value_or(0)).to(input.dtype());
}

void ReversibleContext::begin_step(bool keeps) {
  if (!recomputes_) return;
  Step& step = steps_.emplace_back();
  if (keeps) step.inputs = keep(state_);
  const torch_ext::NoDispatchGuard no_dispatch;
  for (const at::Tensor& tensor : state_) step.shapes.emplace_back(tensor);
  step.sample = sample_of(state_);
}

void ReversibleContext::end_step(State outputs, decltype(Step::undo) undo) {
  state_ = std::move(outputs);
  if (recomputes_) steps_.back().undo = std::move(undo);
}

std::pair<at::Tensor, ReversibleContext::Repeatable> ReversibleContext::call(
    const std::string& name, torch::nn::Module* module, State arguments,
    const std::function<at::Tensor(std::span<const at::Tensor>)>& function) {
  if (!recomputes_) return {function(arguments), {}};
  Repeatable repeatable{{}, std::make_shared<at::Tensor>()};
  activation::CheckpointedCall checkpointed{&typeid(ReversibleContext), arguments};
  if (module != nullptr) checkpointed.modules = {module};
  checkpointed.recompute = [function,
                            result = repeatable.result](std::span<const at::Tensor> tensors) {
    *result = function(tensors).tensor_data();
  };
  {
    const torch_ext::NoDispatchGuard no_dispatch;
    repeatable.region =
        std::make_shared<activation::CheckpointedRegion>(name, std::move(checkpointed), nullptr);
  }
  activation::CheckpointedRegion& region = *repeatable.region;
  const auto release = c10::make_scope_exit([&] { region.release_arguments(); });
  at::Tensor result;
  {
    const activation::ForwardGuard guard(region, false, shared_from_this());
    result = function(arguments);
  }
  const size_t step = steps_.size() - 1;
  region.drop_for([this, step] { rewind_to(step); });
  is_needed_ = is_needed_ || region.has_saved();
  error_.note_result(result);
  return {result, repeatable};
}

at::Tensor ReversibleContext::Repeatable::again(State arguments, bool refill) const {
  region->recompute_on(std::move(arguments), refill);
  return std::exchange(*result, {});
}

void ReversibleContext::add_half(const Coupling& coupling, size_t branch, const std::string& name,
                                 bool keeps) {
  begin_step(keeps);
  const Call& module_call = coupling.branches_[branch];
  const CouplingFn coupling_fn = coupling.coupling_fn_;
  const int64_t dim = coupling.dim_;
  const auto changing = call(name, module_call.module.get(), {state_[1]},
                             [module_call, type = type_](std::span<const at::Tensor> x) {
                               return run_on(module_call, x[0], type);
                             });
  const auto combine = [coupling_fn, dim](std::span<const at::Tensor> x) {
    return mixed(coupling_fn, x[0], x[1], dim);
  };
  // An addition saves nothing for backward, so it needs no region.
  const State terms{state_[0], changing.first};
  const auto mixing = coupling_fn == CouplingFn::add ? std::pair(combine(terms), Repeatable())
                                                     : call(name, nullptr, terms, combine);
  end_step({state_[1], mixing.first},
           [coupling_fn, dim, first = changing.second, second = mixing.second](
               const Step& step, const State& outputs, State inputs, bool refill) {
             if (inputs.empty()) inputs = {{}, with_layout(outputs[0], step.shapes[1])};
             const at::Tensor change = first.again({inputs[1]}, refill);
             if (!inputs[0].defined())
               inputs[0] =
                   with_layout(unmixed(coupling_fn, outputs[1], change, dim), step.shapes[0]);
             if (second.region && refill) second.again({inputs[0], change}, true);
             return inputs;
           });
}

void ReversibleContext::add_module(const Block& block, const std::string& name, bool keeps) {
  begin_step(keeps);
  const Call& module_call = block.forward;
  const at::ScalarType type = type_for(*module_call.module, state_[0]);
  const auto made = call(name, module_call.module.get(), state_,
                         [module_call, type](std::span<const at::Tensor> x) {
                           return run_on(module_call, x[0], type);
                         });
  end_step({dense(made.first)},
           [this, inverse = block.inverse, forward = made.second](
               const Step& step, const State& outputs, State inputs, bool refill) {
             if (inputs.empty()) {
               const at::Tensor output = outputs[0].clone();  // the inverse may edit it
               forward.region->run_with([&] {
                 const at::NoGradGuard no_grad;
                 inputs = {inverse(output)};
               });
               inputs[0] = with_layout(dense(inputs[0]), step.shapes[0]);
             }
             // A sample might miss the elements for which the application's inverse is wrong.
             if (refill) error_.measure(forward.again(inputs, true), outputs[0]);
             return inputs;
           });
}

/// Splits the state into halves along `dim`, or joins it into one tensor if `dim` is empty.
void ReversibleContext::regroup(std::optional<int64_t> dim) {
  if (dim == dim_) return;
  const auto convert = [](const State& state, std::optional<int64_t> from,
                          std::optional<int64_t> to) {
    const at::Tensor full = joined(state, from.value_or(0));
    return to ? halves_of(full, *to) : State{full};
  };
  begin_step(false);
  end_step(
      convert(state_, dim_, dim),
      [convert, dim, before = dim_](const Step& step, const State& outputs, State inputs, bool) {
        inputs = convert(outputs, dim, before);
        for (size_t i = 0; i < inputs.size(); ++i)
          inputs[i] = with_layout(inputs[i], step.shapes[i]);
        return inputs;
      });
  dim_ = dim;
}

/// Saves the state for backward. Inside a checkpointed region, that region drops and recomputes it.
ReversibleContext::Kept ReversibleContext::keep(const State& state) const {
  Kept kept;
  for (const at::Tensor& tensor : state) {
    if (outer_ != nullptr) {
      const torch_ext::NoDispatchGuard no_dispatch;
      kept.push_back((*outer_)(tensor));
      continue;
    }
    kept.emplace_back([value = tensor.tensor_data(), stamp = torch_ext::VersionStamp(tensor)] {
      if (stamp.edited())
        fail(
            "a tensor that a reversible sequence has kept, its input or output, was edited in "
            "place before backward; edit a clone instead");
      return value;
    });
  }
  return kept;
}

void ReversibleContext::rewind_to(size_t step) {
  const std::scoped_lock lock(mutex_);
  const torch_ext::NoDispatchGuard no_dispatch;
  const at::NoGradGuard no_grad;
  const torch_ext::NoAutocastGuard no_autocast;
  if (position_ <= step) {
    state_ = unpacked(end_);
    position_ = steps_.size();
    error_.restart(state_);
  }
  // After a failure, the next call starts again from the end.
  for (size_t at = std::exchange(position_, 0); at-- > step;) {
    const Step& current = steps_[at];
    state_ = current.undo(current, state_, unpacked(current.inputs), at == step);
    error_.measure(sample_of(state_), current.sample);
  }
  error_.check();
  position_ = step;
}

}  // namespace deepshard::reversible
