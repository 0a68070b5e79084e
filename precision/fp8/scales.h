#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/precision/fp8/arithmetic.h>

namespace deepshard::fp8 {

enum class Role : int64_t { input, weight, gradient };
inline constexpr int64_t kRoles = 3;

at::ScalarType type_for(Role role, Fp8Format format);

/// The FP8 scales of some layers during one optimizer step. They never change, so that neither the
/// order of the passes nor a recomputation matters.
class Scales {
 public:
  /// `history` is [layers, roles, steps], the newest first. Gradients carry `loss_factor`.
  Scales(Fp8Config config, at::Tensor history, double loss_factor);

  /// Quantises `values`, and also returns the scale that it used. That comes from the tensor's
  /// current amax if the history has none that fits. The factor is NaN if an element is not finite,
  /// which the cast would hide.
  std::pair<Quantised, at::Tensor> convert(const at::Tensor& values, int64_t layer, Role role,
                                           bool record) const;

  /// Returns the largest magnitudes that have been recorded, as [layers, roles].
  const at::Tensor& seen() const { return seen_; }
  /// Returns the history after a step with these amaxes. An amax that is 0 or not finite is left
  /// out.
  at::Tensor history_after(const at::Tensor& amaxes) const;

  const at::Tensor& history() const { return history_; }
  /// Returns the scales that the history gives, as [layers, roles].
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
