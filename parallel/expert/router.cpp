#include <deepshard/common/fail.h>
#include <deepshard/parallel/expert/router.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/gradient_hooks.h>

namespace deepshard::parallel {
namespace {

/// Stands for one call of a router in the graph. A recomputation's own graph never runs, so a call
/// counts once however often it is repeated.
struct RouterHook final : torch_ext::GradientHook {
  at::Tensor apply(const at::Tensor& gradient) const override {
    if (router->measure == Router::Measure::in_backward) router->add_load(load);
    if (!router->balancing_gradient.defined()) return gradient;
    return gradient.add(counts.unsqueeze(1).mul(router->balancing_gradient).to(gradient.dtype()));
  }

  std::shared_ptr<Router> router;
  at::Tensor counts;  // by token: 1, or 0 for padding
  at::Tensor load;
};

}  // namespace

Router::Router(int64_t count, const MixtureOptions& its_options)
    : experts(count), options(its_options) {
  if (options.top_k < 1 || options.top_k > experts)
    fail("top_k is {}, but must be from 1 to the number of experts, {}", options.top_k, experts);
  if (!std::isfinite(options.aux_loss_coef) || options.aux_loss_coef < 0)
    fail("aux_loss_coef is {}, but must be 0 or more", options.aux_loss_coef);
}

void Router::divide_among(const Group& ranks) {
  if (experts % ranks.size() != 0)
    fail("expert_parallel.autoep_size is {}, but must divide the layer's {} experts", ranks.size(),
         experts);
  group = ranks;
}

Routing route(const std::shared_ptr<Router>& router, const at::Tensor& logits,
              const at::Tensor& mask, int token_ranks) {
  if (mask.defined() && mask.numel() != logits.size(0))
    fail("the mask has {} elements, but there are {} tokens", mask.numel(), logits.size(0));
  const at::Tensor probabilities =
      logits.softmax(1, c10::promoteTypes(logits.scalar_type(), at::kFloat));
  const auto [chosen, experts] = probabilities.topk(router->options.top_k, 1);
  if (probabilities.requires_grad() || router->measure == Router::Measure::in_forward) {
    const torch_ext::NoDispatchGuard no_dispatch;
    const at::NoGradGuard no_grad;
    const auto hook = std::make_shared<RouterHook>();
    hook->router = router;
    hook->counts = mask.defined() ? mask.flatten().ne(0).to(probabilities.options())
                                  : probabilities.new_ones({logits.size(0)});
    const at::Tensor counts = hook->counts.unsqueeze(1);
    const at::Tensor choices =
        at::zeros_like(probabilities).scatter_(1, experts, counts.expand_as(experts));
    hook->load =
        at::cat({choices.sum(0), probabilities.mul(counts).sum(0), counts.sum(0)}).to(at::kDouble);
    router->token_ranks = token_ranks;
    if (router->measure == Router::Measure::in_forward) router->add_load(hook->load);
    torch_ext::add_gradient_hook(probabilities, hook);
  } else {
    router->ran_outside_graph = true;
  }
  return {experts, router->options.normalize ? chosen.div(chosen.sum(1, true)) : chosen};
}

void add_loads_in_graph(const at::Tensor& loss) {
  for (const auto& hook : torch_ext::find_gradient_hooks(loss)) {
    if (const auto* call = dynamic_cast<const RouterHook*>(hook.get()))
      call->router->add_load(call->load);
  }
}

}  // namespace deepshard::parallel
