#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <deepshard/kernels/gpu/fp8_cast.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/torch_ext/custom_operator.h>

namespace deepshard::kernels::gpu {
namespace {

using at::Tensor;

Values describe_values(const Tensor& t) {
  return {t.const_data_ptr(), element_type_of(t), t.numel()};
}

std::tuple<Tensor, Tensor> fp8_scale_kernel(const Tensor& values, const Tensor& limit,
                                            const std::optional<Tensor>& delayed,
                                            const std::optional<Tensor>& seen, double carried,
                                            double most_scaled, double most_waste) {
  const Tensor amaxes = at::empty({blocks_for(values.numel())}, limit.options());
  launch(Amax{describe_values(values), amaxes.mutable_data_ptr<float>()}, amaxes.numel(),
         {{values}, {amaxes}});
  const Tensor scale = at::empty({}, limit.options());
  const Tensor factor = at::empty({}, limit.options());
  launch(Fp8Scale{amaxes.const_data_ptr<float>(), amaxes.numel(), limit.const_data_ptr<float>(),
                  delayed ? delayed->const_data_ptr<float>() : nullptr,
                  seen ? seen->mutable_data_ptr<float>() : nullptr, static_cast<float>(carried),
                  static_cast<float>(most_scaled), static_cast<float>(most_waste),
                  scale.mutable_data_ptr<float>(), factor.mutable_data_ptr<float>()},
         1,
         {{amaxes, limit, delayed.value_or(Tensor())}, {scale, factor, seen.value_or(Tensor())}});
  return {scale, factor};
}

Tensor fp8_cast_kernel(const Tensor& values, const Tensor& scale, bool is_e5m2) {
  Tensor out =
      at::empty_strided(values.sizes(), values.strides(),
                        values.options().dtype(is_e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn));
  launch(Fp8Cast{describe_values(values), scale.const_data_ptr<float>(), is_e5m2,
                 static_cast<uint8_t*>(out.mutable_data_ptr())},
         blocks_for(values.numel()), {{values, scale}, {out}});
  return out;
}

}  // namespace

bool fits_fp8_kernels(const Tensor& values) {
  return has_accelerator_type(values) && values.is_non_overlapping_and_dense() &&
         values.numel() > 0;
}

std::tuple<Tensor, Tensor> fp8_scale(const Tensor& values, const Fp8ScaleOptions& options) {
  static const torch_ext::CustomOperator<fp8_scale_kernel> op(
      "fp8_scale(Tensor values, Tensor limit, Tensor? delayed, Tensor(a!)? seen, float carried, "
      "float most_scaled, float most_waste) -> (Tensor, Tensor)");
  return op(values, options.limit, options.delayed, options.seen, options.carried,
            options.most_scaled, options.most_waste);
}

Tensor fp8_cast(const Tensor& values, const Tensor& scale, at::ScalarType type) {
  static const torch_ext::CustomOperator<fp8_cast_kernel> op(
      "fp8_cast(Tensor values, Tensor scale, bool is_e5m2) -> Tensor");
  return op(values, scale, type == at::kFloat8_e5m2);
}

}  // namespace deepshard::kernels::gpu
