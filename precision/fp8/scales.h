#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/precision/fp8/arithmetic.h>

namespace deepshard::fp8 {

enum class Role : int64_t { input, weight, gradient };
inline constexpr int64_t kRoles = 3;

at::ScalarType type_for(Role role, Fp8Format format);

/// The scales of some layers during one update. They never change, so that neither the order of the
/// passes nor a replay matters.
class Scales {
 public:
  /// `history` is [layers, roles, updates], the newest first. Gradients carry `loss_factor`.
  Scales(Fp8Config config, at::Tensor history, double loss_factor);

  /// The scale is the tensor's own if the history has none that fits. The factor is NaN if an
  /// element is not finite, which the cast would hide. Also returns the scale.
  std::pair<Quantised, at::Tensor> convert(const at::Tensor& values, int64_t layer, Role role,
                                           bool record) const;

  /// [layers, roles]: the largest magnitudes that have been recorded.
  const at::Tensor& seen() const { return seen_; }
  /// The history after an update with these amaxes. One that is 0 or not finite leaves no trace.
  at::Tensor history_after(const at::Tensor& amaxes) const;

  const at::Tensor& history() const { return history_; }
  /// [layers, roles].
  const at::Tensor& scales() const { return scales_; }
  Fp8Format format() const { return config_.format; }

 private:
  Fp8Config config_;
  at::Tensor history_;
  double loss_factor_;
  at::Tensor limits_;  // by role
  at::Tensor scales_;
  at::Tensor seen_;
};

}  // namespace deepshard::fp8
