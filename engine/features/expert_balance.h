#pragma once

#include <deepshard/engine/features/feature.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/parallel/expert/router.h>

namespace deepshard::engine {

/// Measures the experts' load, and applies the balancing loss of Switch Transformer to all tokens
/// of an optimizer step.
///
/// That loss is a sum over the experts of their share of the tokens times their mean probability.
/// Once the shares are known, its gradient is the same for every token. With one micro-batch, they
/// are known when its backward pass starts. With more, each must be run once beforehand.
class ExpertBalance final : public Feature {
 public:
  /// Collective.
  ExpertBalance(const Environment& environment, const ShardedModel& model);

  /// Returns whether any layer on any stage has a balancing loss.
  bool balances() const { return balances_; }
  /// Runs `forward`, which runs a micro-batch of the next step, without gradients. It leaves the
  /// buffers and the random generators as they were, so that training repeats the same routing.
  void measure(const BackwardOptions& options, const std::function<void()>& forward);
  /// Collective. Adds up what the ranks have measured. `before_backward` calls it if it has to.
  void finish_measuring();
  /// Forgets the micro-batches since the last step.
  void clear();

  void check_backward(const GradAccumulator& accumulator) const override;
  void before_backward(const BackwardPassInfo& pass) override;
  void after_backward() override;
  bool needs_host_sync() const override { return !layers_.empty(); }
  void after_reduce(Step& step) override;
  void load_state(const checkpoints::LoadedState& /*state*/) override { clear(); }

 private:
  struct Layer {
    std::string name;
    int64_t experts;
    double coefficient;
    std::shared_ptr<parallel::Router> router{};  // null on other pipeline stages
  };

  /// The sums over all ranks.
  struct Totals {
    std::vector<at::Tensor> loads;  // by layer, on the CPU
    double count;
  };

  void refuse_other_uses_of_experts(const at::Tensor& loss) const;
  void measure_from_graph(const at::Tensor& loss) const;
  Totals take_totals(double count) const;
  /// Returns the load of all layers with that many experts, which Transformers takes together.
  at::Tensor pooled(const Totals& totals, int64_t experts) const;
  double loss_of(const Totals& totals) const;
  void set_measure(parallel::Router::Measure measure) const;

  const Mesh& mesh_;
  const ShardedModel& model_;
  std::vector<Layer> layers_;
  bool balances_ = false;
  std::optional<double> measured_count_;      // of this rank, if `measure` was called in this step
  std::vector<at::Tensor> generator_states_;  // after the last of those calls
  std::optional<Totals> totals_;
};

}  // namespace deepshard::engine
