#pragma once

#include <deepshard/zero/flat_weights.h>

namespace deepshard::zero {

/// Code that reads or clips `.grad` after the engine's backward would silently find nothing. So
/// until the next call of the engine, each `.grad` is a tensor that throws when it is used.
class GradGuard {
 public:
  explicit GradGuard(const FlatWeights& weights);
  ~GradGuard() { lower(); }
  GradGuard(const GradGuard&) = delete;
  GradGuard& operator=(const GradGuard&) = delete;

  void raise();
  void lower();

 private:
  const FlatWeights& flat_;
  std::vector<at::Tensor> decoys_;  // by weight
};

}  // namespace deepshard::zero
