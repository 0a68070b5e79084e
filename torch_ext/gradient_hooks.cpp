#include <deepshard/torch_ext/gradient_hooks.h>
#include <torch/csrc/autograd/function.h>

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

}  // namespace

void add_gradient_hook(const at::Tensor& result, std::shared_ptr<const GradientHook> hook) {
  if (result.grad_fn())
    result.grad_fn()->add_pre_hook(std::make_unique<FindablePreHook>(std::move(hook)));
}

std::vector<std::shared_ptr<const GradientHook>> find_gradient_hooks(const at::Tensor& loss) {
  std::vector<std::shared_ptr<const GradientHook>> found;
  if (!loss.defined() || !loss.grad_fn()) return found;
  std::vector<const torch::autograd::Node*> stack{loss.grad_fn().get()};
  std::unordered_set<const torch::autograd::Node*> seen{stack.front()};
  while (!stack.empty()) {
    const torch::autograd::Node* node = stack.back();
    stack.pop_back();
    for (const auto& each : node->pre_hooks()) {
      if (const auto* findable = dynamic_cast<const FindablePreHook*>(each.get()))
        found.push_back(findable->hook);
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second)
        stack.push_back(edge.function.get());
    }
  }
  return found;
}

}  // namespace deepshard::torch_ext
