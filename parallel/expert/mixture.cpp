#include <deepshard/common/fail.h>
#include <deepshard/parallel/expert/experts.h>
#include <deepshard/parallel/expert/mixture.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <fmt/ranges.h>

namespace deepshard::parallel {

MixtureWeights MixtureWeights::random(int64_t experts, int64_t width, int64_t inner) {
  const auto draw = [](at::IntArrayRef sizes) {
    const double bound = 1 / std::sqrt(sizes.back());
    return at::empty(sizes).uniform_(-bound, bound);
  };
  return {draw({experts, width}), draw({experts, 2 * inner, width}), draw({experts, width, inner})};
}

class MixtureOfExpertsImpl::Experts final : public SplitModule {
 public:
  Experts(const MixtureWeights& full, std::shared_ptr<Router> its_router)
      : SplitModule(its_router->group),
        gate_up(register_split("gate_up_proj", full.gate_up_proj, {})),
        down(register_split("down_proj", full.down_proj, {})),
        router_(std::move(its_router)) {}

  std::shared_ptr<Router> router() const override { return router_; }

  at::Tensor gate_up;
  at::Tensor down;

 private:
  std::shared_ptr<Router> router_;
};

MixtureOfExpertsImpl::MixtureOfExpertsImpl(const MixtureWeights& full, const Group& expert_group,
                                           const MixtureOptions& options) {
  const auto& [gate, gate_up, down] = full;
  if (gate.dim() != 2 || down.dim() != 3 || down.sizes().slice(0, 2) != gate.sizes() ||
      gate_up.sizes() != at::IntArrayRef{gate.size(0), 2 * down.size(2), gate.size(1)})
    fail(
        "a mixture needs weights of [experts, width], [experts, 2 x inner, width] and [experts, "
        "width, inner], but got [{}], [{}] and [{}]",
        fmt::join(gate.sizes(), ", "), fmt::join(gate_up.sizes(), ", "),
        fmt::join(down.sizes(), ", "));
  const auto router = std::make_shared<Router>(gate.size(0), options);
  router->divide_among(expert_group);
  gate_ = register_module("gate", std::make_shared<Module>())
              ->register_parameter("weight", gate.detach().clone());
  experts_ = register_module("experts", std::make_shared<Experts>(full, router));
}

at::Tensor MixtureOfExpertsImpl::forward(const at::Tensor& x, const at::Tensor& mask,
                                         const Group* token_ranks) const {
  const auto shared = [&](const at::Tensor& weight) {
    return token_ranks != nullptr ? share(weight, *token_ranks) : weight;
  };
  // FP8's error would change which experts are chosen.
  const torch_ext::DispatchModeGuard no_fp8(torch_ext::DispatchLevel::linear, nullptr);
  const at::Tensor tokens = x.unsqueeze(0).flatten(0, -2);
  const Routing routing = route(experts_->router(), at::linear(tokens, shared(gate_)), mask,
                                token_ranks != nullptr ? token_ranks->size() : 1);
  return run_experts(tokens, routing, shared(experts_->gate_up), shared(experts_->down),
                     experts_->group())
      .view(x.sizes());
}

}  // namespace deepshard::parallel
