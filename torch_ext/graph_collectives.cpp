#include <deepshard/torch_ext/graph_collectives.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>

namespace deepshard::torch_ext {
namespace {

struct CollectiveMark : torch::autograd::FunctionPreHook {
  explicit CollectiveMark(int count) : ranks(count) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    return gradients;
  }

  int ranks;
};

std::atomic<void (*)(int)> collective_listener;

}  // namespace

void mark_collective(const at::Tensor& result, int ranks) {
  if (result.grad_fn()) result.grad_fn()->add_pre_hook(std::make_unique<CollectiveMark>(ranks));
}

int collective_ranks(const torch::autograd::Node& node) {
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* mark = dynamic_cast<const CollectiveMark*>(hook.get())) return mark->ranks;
  }
  return 0;
}

void before_collective(int ranks) {
  if (auto* const listener = collective_listener.load()) listener(ranks);
}

void set_collective_listener(void (*listener)(int)) { collective_listener = listener; }

}  // namespace deepshard::torch_ext
