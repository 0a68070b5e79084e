#include <deepshard/torch_ext/gradient_hooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

namespace deepshard::torch_ext {
namespace {

struct FindablePreHook : torch::autograd::FunctionPreHook {
  explicit FindablePreHook(std::shared_ptr<const GradientHook> own) : hook(std::move(own)) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    return {gradients[0].defined() ? hook->apply(gradients[0]) : gradients[0]};
  }
  std::shared_ptr<const GradientHook> hook;
};

struct AliasMark final : GradientHook {
  at::Tensor apply(const at::Tensor& gradient) const override { return gradient; }
};

std::vector<std::shared_ptr<const GradientHook>> hooks_of(const torch::autograd::Node& node) {
  std::vector<std::shared_ptr<const GradientHook>> found;
  for (const auto& each : node.pre_hooks()) {
    if (const auto* findable = dynamic_cast<const FindablePreHook*>(each.get()))
      found.push_back(findable->hook);
  }
  return found;
}

/// Visits each node once, and goes on to its inputs if `visit` returns true.
void walk_graph(const at::Tensor& loss,
                c10::function_ref<bool(const torch::autograd::Node&)> visit) {
  if (!loss.defined() || !loss.grad_fn()) return;
  std::vector<const torch::autograd::Node*> stack{loss.grad_fn().get()};
  std::unordered_set<const torch::autograd::Node*> seen{stack.front()};
  while (!stack.empty()) {
    const torch::autograd::Node* node = stack.back();
    stack.pop_back();
    if (!visit(*node)) continue;
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second)
        stack.push_back(edge.function.get());
    }
  }
}

}  // namespace

void add_gradient_hook(const at::Tensor& result, std::shared_ptr<const GradientHook> hook) {
  if (result.grad_fn())
    result.grad_fn()->add_pre_hook(std::make_unique<FindablePreHook>(std::move(hook)));
}

std::vector<std::shared_ptr<const GradientHook>> find_gradient_hooks(const at::Tensor& loss) {
  std::vector<std::shared_ptr<const GradientHook>> found;
  walk_graph(loss, [&](const torch::autograd::Node& node) {
    std::ranges::move(hooks_of(node), std::back_inserter(found));
    return true;
  });
  return found;
}

at::Tensor marked_alias(const at::Tensor& tensor) {
  at::Tensor alias = tensor.alias();
  add_gradient_hook(alias, std::make_shared<AliasMark>());
  return alias;
}

std::vector<at::Tensor> leaves_before_marks(const at::Tensor& loss) {
  std::vector<at::Tensor> leaves;
  walk_graph(loss, [&](const torch::autograd::Node& node) {
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node))
      leaves.push_back(leaf->variable);
    return std::ranges::none_of(hooks_of(node), [](const auto& hook) {
      return dynamic_cast<const AliasMark*>(hook.get()) != nullptr;
    });
  });
  return leaves;
}

}  // namespace deepshard::torch_ext
