#pragma once

#include <deepshard/model_view/model_view.h>
#include <deepshard/torch_ext/versions.h>
#include <deepshard/zero/params/flat_params.h>

namespace deepshard::zero {

/// Detects the changes that the application has made to the parameters outside the engine.
class ParamChangeTracker {
 public:
  explicit ParamChangeTracker(const FlatParams& params) : flat_(params) { forget(); }

  /// Returns whether this rank has edited a parameter, or given one other memory, since `forget`.
  /// Throws Error if a parameter has changed its shape or type, or if the model has a trainable
  /// parameter that the engine does not.
  bool inspect(const ModelView& model);
  /// Collective. Throws Error if the changes have left the ranks with different values. Otherwise
  /// it moves the parameters that were given other memory back into their buckets.
  void accept();
  /// Takes the current values as the baseline for `inspect`.
  void forget();

  /// Collective. Throws Error unless all copies of each parameter have the same bits.
  void require_equal_replicas() const;

 private:
  void accept_within_stage();
  bool is_edited(size_t param) const;
  bool has_moved(size_t param) const;
  void take_back(size_t param, const at::Tensor& value) const;
  void require_known(const ModelView& model) const;

  const FlatParams& flat_;
  std::vector<torch_ext::VersionStamp> stamps_;
  std::vector<uint64_t> sampled_hashes_;  // for edits through .data(), which keep the version
  std::vector<const void*> identities_;   // sorted
};

}  // namespace deepshard::zero
