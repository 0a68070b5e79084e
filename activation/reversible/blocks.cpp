#include <deepshard/activation/recompute/state.h>
#include <deepshard/activation/reversible/context.h>
#include <deepshard/common/fail.h>
#include <deepshard/model_view/module_view.h>
#include <deepshard/torch_ext/generators.h>

namespace deepshard {

Coupling::Coupling(std::string name, reversible::Call f, reversible::Call g,
                   reversible::CouplingFn coupling_fn, int64_t dim)
    : Module(std::move(name)),
      branches_{std::move(f), std::move(g)},
      coupling_fn_(coupling_fn),
      dim_(dim) {
  if (!branches_[0].module || !branches_[1].module) fail("a coupling's branch is null");
  register_module("f", branches_[0].module);
  register_module("g", branches_[1].module);
}

at::Tensor Coupling::forward(const at::Tensor& input) {
  reversible::State state = reversible::halves_of(input, dim_);
  for (const reversible::Call& branch : branches_) {
    const at::Tensor change = reversible::run_on(branch, state[1], input.scalar_type());
    state = {state[1], reversible::mixed(coupling_fn_, state[0], change, dim_)};
  }
  return reversible::joined(state, dim_).to(input.dtype());
}

at::Tensor Coupling::inverse(const at::Tensor& output) {
  reversible::State state = reversible::halves_of(output, dim_);
  for (const reversible::Call& branch : {branches_[1], branches_[0]}) {
    const at::Tensor change = reversible::run_on(branch, state[0], output.scalar_type());
    state = {reversible::unmixed(coupling_fn_, state[1], change, dim_), state[0]};
  }
  return reversible::joined(state, dim_).to(output.dtype());
}

ReversibleSequence::ReversibleSequence(ReversibleOptions options)
    : Module("ReversibleSequence"), options_(options) {
  if (options.keep_every < 0) fail("keep_every is {}, but must be 0 or more", options.keep_every);
  if (const double limit = options.max_drift.value_or(0); std::isnan(limit) || limit < 0)
    fail("max_drift is {}, but must be 0 or more", limit);
}

void ReversibleSequence::append(reversible::Block block) {
  if (!block.forward.module) fail("a reversible block is null");
  register_module(std::to_string(blocks_.size()), block.forward.module);
  blocks_.push_back(std::move(block));
}

at::Tensor ReversibleSequence::forward(const at::Tensor& input) {
  return reversible::ReversibleContext::run_forward(*this, input);
}

at::Tensor ReversibleSequence::inverse(const at::Tensor& output) {
  at::Tensor values = output;
  for (size_t i = blocks_.size(); i-- > 0;) {
    const torch::nn::Module& module = *blocks_[i].forward.module;
    values = blocks_[i].inverse(values.to(reversible::type_for(module, values)));
  }
  return values.to(output.dtype());
}

double ReversibleSequence::drift() const { return drift_->defined() ? drift_->item<double>() : 0; }

double reversible::round_trip_error(const Block& block, const at::Tensor& input) {
  if (!block.forward.module) fail("round_trip_error: the module is null");
  const at::NoGradGuard no_grad;
  const at::Device where = input.device();
  const torch_ext::GeneratorGuard draws(torch_ext::default_generators({&where, 1}));
  const std::array roots{block.forward.module.get()};
  at::Tensor back;
  activation::RecomputeState({modes_of(roots)}).run_with([&] {
    roots[0]->eval();
    back = block.inverse(block.forward.run(input.clone()));
  });
  if (back.sizes() != input.sizes())
    fail("round_trip_error: the inverse gives another shape than the input's");
  const at::Tensor exact = input.to(at::kDouble);
  const auto distance = back.sub(exact).norm().item<double>();
  return distance == 0 ? 0 : distance / exact.norm().item<double>();
}

}  // namespace deepshard
