#pragma once

#include <deepshard/zero/params/flat_params.h>

#include <map>

namespace deepshard::zero {

/// Code that reads or clips `.grad` after the engine's backward would silently find nothing. So
/// until the next call of the engine, each `.grad` is a tensor that throws when it is used.
class GradGuard {
 public:
  explicit GradGuard(const FlatParams& params);
  ~GradGuard() { disarm(); }
  GradGuard(const GradGuard&) = delete;
  GradGuard& operator=(const GradGuard&) = delete;

  void arm();
  void disarm();

  /// Returns for each parameter that `arm` has covered whether the application has since set its
  /// `.grad` to nothing, as `zero_grad` does.
  std::map<std::string, bool> cleared_by_name() const;

 private:
  const FlatParams& flat_;
  std::vector<at::Tensor> sentinels_;  // by parameter
  std::vector<size_t> armed_;
};

}  // namespace deepshard::zero
