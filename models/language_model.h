#pragma once

#include <torch/nn/module.h>

namespace deepshard::models {

/// What the launcher trains: a model that predicts each next token.
class LanguageModel : public torch::nn::Module {
 public:
  using Module::Module;

  /// The mean cross-entropy. Both tensors are token ids, [samples, length].
  virtual at::Tensor loss(const at::Tensor& inputs, const at::Tensor& targets) = 0;

  virtual int64_t vocabulary() const = 0;
  virtual int64_t positions() const = 0;

  /// Whether blocks run under `deepshard::checkpoint`.
  void set_recompute(bool on) { recompute_ = on; }
  bool recomputes() const { return recompute_; }

 private:
  bool recompute_ = false;
};

}  // namespace deepshard::models
