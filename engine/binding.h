#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/engine/binding_options.h>
#include <deepshard/engine/engine.h>
#include <deepshard/zero/gather/gatherer.h>

namespace deepshard::engine {

/// An engine with the further calls that a binding to another language needs. They are not part of
/// the C++ API.
class BoundEngine : public Engine {
 public:
  BoundEngine(const ViewFactory& factory, const ConfigSource& config, const Options& options,
              BindingOptions binding);

  const checkpoints::Counters& counters() const;
  /// Returns how many micro-batches `step` has ended since the last optimizer step.
  int64_t micro_batches() const;
  /// Returns whether there has been a backward pass since the last `step`.
  bool has_open_micro_batch() const;
  /// Returns fp16's loss scale, or 1.
  double loss_scale() const;
  bool has_failed() const;

  /// As GradGuard::cleared_by_name, since the last backward pass.
  std::map<std::string, bool> cleared_gradients() const;
  /// Collective. Forgets the gradients since the last optimizer step.
  void discard_gradients();

  /// Runs `work` with the forward pass's FP8 layers, for a recomputation that the host language has
  /// started inside a backward pass.
  void recompute(const std::function<void()>& work) const;

  /// Collective. Does `with_whole_weights`, for as long as the result lives.
  std::unique_ptr<zero::ParamGatherer::FullScope> gather(const std::vector<at::Tensor>& params);

  /// Collective. Returns a parameter's full value, in fp32 if it has a master weight.
  at::Tensor master_weight(const at::Tensor& param);
  /// Collective. Returns one of a parameter's full tensors of optimizer state, such as "exp_avg".
  at::Tensor optimizer_state(const at::Tensor& param, const std::string& name);
};

}  // namespace deepshard::engine
