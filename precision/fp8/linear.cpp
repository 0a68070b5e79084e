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

struct Remembered : torch::CustomClassHolder {
  Remembered(Fp8LayerState where, const Tensor& input, const Tensor& weight)
      : site(std::move(where)),
        input_type(input.scalar_type()),
        weight_type(weight.scalar_type()),
        transposed(weight.stride(0) == 1) {}

  Fp8LayerState site;
  at::ScalarType input_type;
  at::ScalarType weight_type;
  bool transposed;  ///< the weight's gradient should lie as it does
};

struct Fp8Product : ag::Function<Fp8Product> {
  static Tensor forward(ag::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Fp8LayerState& site, at::ScalarType type) {
    const torch_ext::NoAutocastGuard no_autocast;
    const bool records =
        site.records && torch_ext::BackwardState::current().id < 0;  // not in a replay
    const Quantised x = site.scales->convert(input, site.layer, Role::input, records).first;
    const auto [w, weight_scale] = site.scales->convert(weight, site.layer, Role::weight, records);
    // A copy of the weight would undo stage 3, so backward quantises it again.
    context->save_for_backward({weight.requires_grad() ? x.values : Tensor(), x.factor,
                                input.requires_grad() ? weight : Tensor(), weight_scale, w.factor});
    context->saved_data["site"] =
        c10::IValue::make_capsule(c10::make_intrusive<Remembered>(site, input, weight));
    return product(x, w, type);
  }

  static ag::variable_list backward(ag::AutogradContext* context,
                                    const ag::variable_list& gradients) {
    if (at::GradMode::is_enabled())
      fail("an FP8 layer cannot be differentiated twice; name its weight in deepshard.fp8.exclude");
    const torch_ext::NoAutocastGuard no_autocast;
    const auto known =
        c10::static_intrusive_pointer_cast<Remembered>(context->saved_data["site"].toCapsule());
    const Fp8LayerState& site = known->site;
    const ag::variable_list saved = context->get_saved_variables();
    const Quantised g =
        site.scales->convert(gradients[0], site.layer, Role::gradient, site.records).first;

    ag::variable_list results(4);
    if (context->needs_input_grad(0)) {
      const Quantised w{quantise(saved[2], saved[3], type_for(Role::weight, site.scales->format())),
                        saved[4]};
      results[0] = product(g, w.t(), known->input_type);
    }
    if (context->needs_input_grad(1)) {
      const Quantised x{saved[0], saved[1]};
      results[1] = known->transposed ? product(g.t(), x, known->weight_type).t()
                                     : product(x.t(), g, known->weight_type);
    }
    return results;
  }
};

bool can_quantise(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

}  // namespace

Tensor multiply(const Tensor& input, const Tensor& weight, const Fp8LayerState& site) {
  const at::DeviceType where = input.device().type();
  if (!can_quantise(input) || !can_quantise(weight) || input.device() != weight.device()) return {};
  if (at::autocast::is_autocast_enabled(where))
    return Fp8Product::apply(input, weight, site, at::autocast::get_autocast_dtype(where));
  return Fp8Product::apply(input, weight, site, weight.scalar_type());
}

}  // namespace deepshard::fp8
