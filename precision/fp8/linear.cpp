#include <ATen/autocast_mode.h>
#include <deepshard/common/fail.h>
#include <deepshard/precision/fp8/linear.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/autograd.h>

namespace deepshard::fp8 {
namespace {

namespace ag = torch::autograd;
using at::Tensor;

struct Fp8SavedState : torch::CustomClassHolder {
  Fp8SavedState(Fp8LayerState layer_state, const Tensor& input, const Tensor& weight)
      : state(std::move(layer_state)),
        input_type(input.scalar_type()),
        weight_type(weight.scalar_type()),
        transposed(weight.stride(0) == 1) {}

  Fp8LayerState state;
  at::ScalarType input_type;
  at::ScalarType weight_type;
  bool transposed;  ///< the weight's gradient should have the weight's layout
};

struct Fp8Matmul : ag::Function<Fp8Matmul> {
  static Tensor forward(ag::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Fp8LayerState& state, at::ScalarType type) {
    const torch_ext::NoAutocastGuard no_autocast;
    const bool records =
        state.records && torch_ext::BackwardState::current().id < 0;  // not in a recomputation
    const Quantised x = state.scales->convert(input, state.layer, Role::input, records).first;
    const auto [w, weight_scale] =
        state.scales->convert(weight, state.layer, Role::weight, records);
    // A copy of the weight would defeat ZeRO stage 3, so backward quantises it again.
    context->save_for_backward({weight.requires_grad() ? x.values : Tensor(), x.factor,
                                input.requires_grad() ? weight : Tensor(), weight_scale, w.factor});
    context->saved_data["state"] =
        c10::IValue::make_capsule(c10::make_intrusive<Fp8SavedState>(state, input, weight));
    return scaled_matmul(x, w, type);
  }

  static ag::variable_list backward(ag::AutogradContext* context,
                                    const ag::variable_list& gradients) {
    if (at::GradMode::is_enabled())
      fail("an FP8 layer cannot be differentiated twice; name its weight in deepshard.fp8.exclude");
    const torch_ext::NoAutocastGuard no_autocast;
    const auto context_state =
        c10::static_intrusive_pointer_cast<Fp8SavedState>(context->saved_data["state"].toCapsule());
    const Fp8LayerState& state = context_state->state;
    const ag::variable_list saved = context->get_saved_variables();
    const Quantised g =
        state.scales->convert(gradients[0], state.layer, Role::gradient, state.records).first;

    ag::variable_list results(4);
    if (context->needs_input_grad(0)) {
      const Quantised w{
          quantise(saved[2], saved[3], type_for(Role::weight, state.scales->format())), saved[4]};
      results[0] = scaled_matmul(g, w.t(), context_state->input_type);
    }
    if (context->needs_input_grad(1)) {
      const Quantised x{saved[0], saved[1]};
      results[1] = context_state->transposed
                       ? scaled_matmul(g.t(), x, context_state->weight_type).t()
                       : scaled_matmul(x.t(), g, context_state->weight_type);
    }
    return results;
  }
};

bool can_quantise(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

}  // namespace

Tensor multiply(const Tensor& input, const Tensor& weight, const Tensor& addend,
                const Fp8LayerState& state) {
  const at::DeviceType device_type = input.device().type();
  if (!can_quantise(input) || !can_quantise(weight) || input.device() != weight.device()) return {};
  const at::ScalarType type = at::autocast::is_autocast_enabled(device_type)
                                  ? at::autocast::get_autocast_dtype(device_type)
                                  : weight.scalar_type();
  if (!addend.defined()) return Fp8Matmul::apply(input, weight, state, type);
  return Fp8Matmul::apply(input, weight, state, at::kFloat).add_(addend).to(type);
}

}  // namespace deepshard::fp8
