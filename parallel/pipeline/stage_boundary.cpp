#include <ATen/ops/zeros.h>
#include <deepshard/common/fail.h>
#include <deepshard/parallel/pipeline/stage_boundary.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>
#include <torch/autograd.h>

namespace deepshard::pipeline {
namespace {

using torch::autograd::AutogradContext;

/// Hides tensors from autograd, which does not look inside a struct for inputs.
struct BoundaryArgs {
  c10::List<at::Tensor> slot;
  at::Tensor result;
};

at::Tensor take_from(const c10::List<at::Tensor>& slot) {
  at::Tensor gradient = slot.empty() ? at::Tensor() : slot.get(0);
  slot.clear();
  return gradient;
}

/// Attaches a received tensor to the graph. Backward stores its gradient in the slot.
struct StageInput : torch::autograd::Function<StageInput> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*source*/,
                            const BoundaryArgs& args) {
    context->set_materialize_grads(false);
    context->saved_data["slot"] = args.slot;
    return args.result;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): LibTorch's signature
  static Values backward(AutogradContext* context, Values gradients) {
    if (gradients[0].defined()) context->saved_data["slot"].toTensorList().push_back(gradients[0]);
    return {{}, {}};
  }
};

/// Represents a sent tensor by a scalar. Backward takes the tensor's gradient from the slot.
struct StageOutput : torch::autograd::Function<StageOutput> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*value*/,
                            const BoundaryArgs& args) {
    context->saved_data["slot"] = args.slot;
    return args.result;
  }

  static Values backward(AutogradContext* context, const Values& /*gradients*/) {
    return {take_from(context->saved_data["slot"].toTensorList()), {}};
  }
};

/// Copies a tensor. A dense tensor keeps its strides, on which later rounding may depend.
at::Tensor dense_copy(const at::Tensor& tensor) { return tensor.detach().clone(); }

}  // namespace

Values StageBoundary::enter(int from, const Message& message) {
  Values values;
  std::vector<Slot>& slots = entries_[from];
  for (const Item& item : message) {
    const Slot& slot = slots.emplace_back();
    values.push_back(item.needs_gradient
                         ? StageInput::apply(source_, BoundaryArgs{slot, item.tensor})
                         : item.tensor);
    if (item.needs_gradient) {
      ++*open_inputs_;
      // One of them may have been computed from another, in a graph that is not here.
      values.back().register_hook([open = open_inputs_](const at::Tensor&) {
        if (*open > 1)
          fail(
              "autograd::grad cannot follow the paths through earlier stages; keep the layers that "
              "it differentiates on one stage with deepshard.pipeline.balance");
      });
    }
    if (item.aliased) aliased_.emplace_back(values.back(), values.back());
  }
  return values;
}

std::map<int, Message> StageBoundary::leave(const std::map<int, Values>& values,
                                            const Values& stage_tensors, at::Device where) {
  *open_inputs_ = 0;
  Values all;
  for (const auto& [tensor, stamp] : std::exchange(aliased_, {})) {
    if (stamp.edited())
      fail(
          "a layer has edited in place a tensor that shares its memory with a skip, a buffer or "
          "another result of an earlier stage, which cannot see the edit; edit a clone");
    all.push_back(tensor);
  }
  for (const auto& [to, outgoing] : values) all.insert(all.end(), outgoing.begin(), outgoing.end());
  std::erase_if(all, [](const at::Tensor& value) { return !value.defined(); });
  for (const at::Tensor& value : all) {
    if (!torch_ext::has_plain_storage(value))
      fail("a sparse, nested or quantized tensor cannot pass between stages; make it dense");
    if (!value.is_cpu() && value.device() != where)
      fail("a tensor on {} cannot leave a stage on {}; move the whole pipeline with to()",
           value.device().str(), where.str());
  }

  std::map<int, Message> messages;
  for (const auto& [to, outgoing] : values) {
    Message& message = messages[to];
    std::vector<Exit>& exits = exits_[to];
    for (const at::Tensor& value : outgoing) {
      Item& item = message.emplace_back();
      Exit& exit = exits.emplace_back();
      if (!value.defined()) continue;
      const auto overlaps = [&](const at::Tensor& other) {
        return torch_ext::shares_storage(value, other);
      };
      item = {
          dense_copy(value), value.requires_grad() && at::GradMode::is_enabled(),
          std::ranges::count_if(all, overlaps) > 1 || std::ranges::any_of(stage_tensors, overlaps)};
      if (item.needs_gradient)
        exit.handle = StageOutput::apply(
            value, BoundaryArgs{exit.slot, at::zeros({}, at::device(where).dtype(at::kFloat))});
    }
  }
  return messages;
}

at::Tensor StageBoundary::root(const std::map<int, Message>& gradients) {
  const at::AutoGradMode with_gradients(true);
  at::Tensor sum;
  // Parameters that only an unused value depends on must stay unreached, as in one process.
  for (const auto& [to, exits] : std::exchange(exits_, {})) {
    for (size_t i = 0; i < exits.size(); ++i) {
      const at::Tensor& gradient = gradients.at(to).at(i).tensor;
      if (!gradient.defined()) continue;
      exits[i].slot.push_back(gradient);
      sum = sum.defined() ? sum.add(exits[i].handle) : exits[i].handle;
    }
  }
  return sum;
}

std::map<int, Message> StageBoundary::take_gradients() {
  std::map<int, Message> messages;
  for (const auto& [from, slots] : entries_) {
    Message& message = messages[from];
    for (const Slot& slot : slots) {
      const at::Tensor gradient = take_from(slot);
      message.push_back({gradient.defined() ? dense_copy(gradient.to_dense()) : gradient});
    }
  }
  return messages;
}

}  // namespace deepshard::pipeline
