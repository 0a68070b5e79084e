#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/activation/recompute/forward_guard.h>
#include <deepshard/activation/reversible/context.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/autocast.h>

namespace deepshard::reversible {
namespace {

Streams unpacked(const std::vector<torch_ext::UnpackHook>& kept) {
  Streams streams;
  for (const auto& unpack : kept) streams.push_back(unpack());
  return streams;
}

at::Tensor laid_out(const at::Tensor& values, const torch_ext::Geometry& shape) {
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

at::Tensor ReversibleContext::lay(const ReversibleSequence& sequence, const at::Tensor& input) {
  const auto trail = std::make_shared<ReversibleContext>(sequence);
  // These are in the graph, which keeps the trail.
  const auto let_go = c10::make_scope_exit([&] { trail->streams_.clear(); });
  trail->streams_ = {dense(input)};
  trail->type_ = input.scalar_type();
  const int64_t period = sequence.options_.keep_every;
  for (int64_t i = 0; i < std::ssize(sequence.blocks_); ++i) {
    const Block& block = sequence.blocks_[i];
    const bool keeps = period > 0 && i % period == 0;
    if (const auto* coupling = block.is_coupling ? block.forward.module->as<Coupling>() : nullptr) {
      trail->regroup(coupling->dim_);
      trail->add_half(*coupling, 0, fmt::format("reversible block {}, branch f", i), keeps);
      trail->add_half(*coupling, 1, fmt::format("reversible block {}, branch g", i), false);
    } else {
      trail->regroup(std::nullopt);
      trail->add_module(block, fmt::format("reversible block {}", i), keeps);
    }
  }
  if (trail->is_needed_) trail->end_ = trail->keep(trail->streams_);
  return joined(trail->streams_, trail->dim_.value_or(0)).to(input.dtype());
}

void ReversibleContext::begin_step(bool keeps) {
  if (!recomputes_) return;
  Step& step = steps_.emplace_back();
  if (keeps) step.inputs = keep(streams_);
  const torch_ext::NoDispatchGuard no_dispatch;
  for (const at::Tensor& stream : streams_) step.shapes.emplace_back(stream);
  step.sample = sample_of(streams_);
}

void ReversibleContext::end_step(Streams outputs, decltype(Step::undo) undo) {
  streams_ = std::move(outputs);
  if (recomputes_) steps_.back().undo = std::move(undo);
}

std::pair<at::Tensor, ReversibleContext::Repeatable> ReversibleContext::call(
    const std::string& name, torch::nn::Module* module, Streams arguments,
    const std::function<at::Tensor(std::span<const at::Tensor>)>& function) {
  if (!recomputes_) return {function(arguments), {}};
  Repeatable repeatable{{}, std::make_shared<at::Tensor>()};
  activation::CheckpointedCall whole{&typeid(ReversibleContext), arguments};
  if (module != nullptr) whole.modules = {module};
  whole.recompute = [function, result = repeatable.result](std::span<const at::Tensor> tensors) {
    *result = function(tensors).tensor_data();
  };
  {
    const torch_ext::NoDispatchGuard no_dispatch;
    repeatable.region =
        std::make_shared<activation::CheckpointedRegion>(name, std::move(whole), nullptr);
  }
  activation::CheckpointedRegion& region = *repeatable.region;
  const auto release = c10::make_scope_exit([&] { region.release_arguments(); });
  at::Tensor result;
  {
    const activation::ForwardGuard recording(region, false, shared_from_this());
    result = function(arguments);
  }
  const size_t step = steps_.size() - 1;
  region.drop_for([this, step] { rewind_to(step); });
  is_needed_ = is_needed_ || region.has_saved();
  error_.note_result(result);
  return {result, repeatable};
}

at::Tensor ReversibleContext::Repeatable::again(Streams arguments, bool refill) const {
  region->recompute_on(std::move(arguments), refill);
  return std::exchange(*result, {});
}

void ReversibleContext::add_half(const Coupling& coupling, size_t branch, const std::string& name,
                                 bool keeps) {
  begin_step(keeps);
  const Call& own = coupling.branches_[branch];
  const CouplingFn coupling_fn = coupling.coupling_fn_;
  const int64_t dim = coupling.dim_;
  const auto changing =
      call(name, own.module.get(), {streams_[1]},
           [own, type = type_](std::span<const at::Tensor> x) { return run_on(own, x[0], type); });
  const auto combine = [coupling_fn, dim](std::span<const at::Tensor> x) {
    return mixed(coupling_fn, x[0], x[1], dim);
  };
  // A sum saves nothing.
  const Streams terms{streams_[0], changing.first};
  const auto mixing = coupling_fn == CouplingFn::add ? std::pair(combine(terms), Repeatable())
                                                     : call(name, nullptr, terms, combine);
  end_step({streams_[1], mixing.first},
           [coupling_fn, dim, first = changing.second, second = mixing.second](
               const Step& step, const Streams& outputs, Streams inputs, bool refill) {
             if (inputs.empty()) inputs = {{}, laid_out(outputs[0], step.shapes[1])};
             const at::Tensor change = first.again({inputs[1]}, refill);
             if (!inputs[0].defined())
               inputs[0] = laid_out(unmixed(coupling_fn, outputs[1], change, dim), step.shapes[0]);
             if (second.region && refill) second.again({inputs[0], change}, true);
             return inputs;
           });
}

void ReversibleContext::add_module(const Block& block, const std::string& name, bool keeps) {
  begin_step(keeps);
  const Call& own = block.forward;
  const at::ScalarType type = type_for(*own.module, streams_[0]);
  const auto made =
      call(name, own.module.get(), streams_,
           [own, type](std::span<const at::Tensor> x) { return run_on(own, x[0], type); });
  end_step({dense(made.first)},
           [this, inverse = block.inverse, forward = made.second](
               const Step& step, const Streams& outputs, Streams inputs, bool refill) {
             if (inputs.empty()) {
               const at::Tensor output = outputs[0].clone();  // the inverse may edit it
               forward.region->run_with([&] {
                 const at::NoGradGuard no_grad;
                 inputs = {inverse(output)};
               });
               inputs[0] = laid_out(dense(inputs[0]), step.shapes[0]);
             }
             // A sample might miss where the program's own inverse is wrong.
             if (refill) error_.measure(forward.again(inputs, true), outputs[0]);
             return inputs;
           });
}

/// Into halves along `dim`, or else into one.
void ReversibleContext::regroup(std::optional<int64_t> dim) {
  if (dim == dim_) return;
  const auto convert = [](const Streams& streams, std::optional<int64_t> from,
                          std::optional<int64_t> to) {
    const at::Tensor whole = joined(streams, from.value_or(0));
    return to ? halves_of(whole, *to) : Streams{whole};
  };
  begin_step(false);
  end_step(convert(streams_, dim_, dim),
           [convert, dim, before = dim_](const Step& step, const Streams& outputs, Streams inputs,
                                         bool) {
             inputs = convert(outputs, dim, before);
             for (size_t i = 0; i < inputs.size(); ++i)
               inputs[i] = laid_out(inputs[i], step.shapes[i]);
             return inputs;
           });
  dim_ = dim;
}

/// Inside a region, that drops these too.
ReversibleContext::Kept ReversibleContext::keep(const Streams& streams) const {
  Kept kept;
  for (const at::Tensor& stream : streams) {
    if (outer_ != nullptr) {
      const torch_ext::NoDispatchGuard no_dispatch;
      kept.push_back((*outer_)(stream));
      continue;
    }
    kept.emplace_back([value = stream.tensor_data(), stamp = torch_ext::VersionStamp(stream)] {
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
    streams_ = unpacked(end_);
    position_ = steps_.size();
    error_.restart(streams_);
  }
  // A failure leaves it to start again.
  for (size_t at = std::exchange(position_, 0); at-- > step;) {
    const Step& own = steps_[at];
    streams_ = own.undo(own, streams_, unpacked(own.inputs), at == step);
    error_.measure(sample_of(streams_), own.sample);
  }
  error_.check();
  position_ = step;
}

}  // namespace deepshard::reversible
