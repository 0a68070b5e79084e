#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <deepshard/kernels/gpu/fp8_cast.h>
#include <deepshard/precision/fp8/scales.h>

#include <cfloat>
#include <cmath>

namespace deepshard::fp8 {
namespace {

constexpr double kRounding = 1.001;
constexpr double kMostWaste = 256;

}  // namespace

at::ScalarType type_for(Role role, Fp8Format format) {
  const bool wide_range =
      format == Fp8Format::e5m2 || (format == Fp8Format::hybrid && role == Role::gradient);
  return wide_range ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
}

Scales::Scales(Fp8Config config, at::Tensor history, double loss_factor)
    : config_(std::move(config)),
      history_(std::move(history)),
      loss_factor_(loss_factor),
      limits_(history_.new_empty({kRoles})) {
  for (int64_t role = 0; role < kRoles; ++role) {
    const double limit = largest(type_for(static_cast<Role>(role), config_.format));
    limits_[role].fill_(std::ldexp(limit, -static_cast<int>(config_.margin)));
  }
  const at::Tensor amax = config_.amax == AmaxRule::max ? history_.amax(2) : history_.select(2, 0);
  scales_ = scale_for(amax, limits_).masked_fill_(amax.eq(0), 0);
  seen_ = at::zeros_like(scales_);
}

std::pair<Quantised, at::Tensor> Scales::convert(const at::Tensor& values, int64_t layer, Role role,
                                                 bool record) const {
  const auto row = static_cast<int64_t>(role);
  const at::ScalarType type = type_for(role, config_.format);
  const bool is_delayed = config_.scaling == Fp8Scaling::delayed;
  // The history leaves the loss scale out, so that it stays valid when the loss scale changes.
  const double carried = role == Role::gradient ? loss_factor_ : 1;
  if (kernels::gpu::fits_fp8_kernels(values)) {
    const auto [scale, factor] = kernels::gpu::fp8_scale(
        values, {limits_[row], is_delayed ? std::optional(scales_[layer][row]) : std::nullopt,
                 is_delayed && record ? std::optional(seen_[layer][row]) : std::nullopt, carried,
                 largest(type) * kRounding, kMostWaste});
    return {{quantise(values, scale, type), factor}, scale};
  }
  const at::Tensor amax = amax_of(values);
  at::Tensor scale = scale_for(amax, limits_[row]);
  if (is_delayed) {
    const at::Tensor known = scales_[layer][row].div(carried).clamp_max_(FLT_MAX);
    // The amax is known before the cast, so a delayed scale that would clip the values, or flush
    // them to 0, need not be used.
    const at::Tensor fits =
        known.mul(amax).le(largest(type) * kRounding).logical_and_(known.mul(kMostWaste).ge(scale));
    scale = known.where(fits, scale);
    if (const at::Tensor seen = seen_[layer][row]; record)
      seen.copy_(seen.maximum(amax.div(carried)));
  }
  const at::Tensor factor = scale.reciprocal().masked_fill_(amax.isfinite().logical_not_(), NAN);
  return {{quantise(values, scale, type), factor}, scale};
}

at::Tensor Scales::history_after(const at::Tensor& amaxes) const {
  const at::Tensor newest = amaxes.unsqueeze(2);
  return at::cat({newest, history_.slice(2, 0, -1)}, 2)
      .where(newest.isfinite().logical_and_(newest.gt(0)), history_);
}

}  // namespace deepshard::fp8
