#pragma once

#include <deepshard/activation/recompute/region.h>
#include <deepshard/activation/reversible/drift.h>

namespace deepshard::reversible {

/// Records one forward pass of a ReversibleSequence, which backward then undoes step by step from
/// the end. Each branch is a checkpointed region, whose recomputation gives both the activations
/// for backward and what is needed to reconstruct the previous state. The context lives as long as
/// any tensor that those regions have saved.
class ReversibleContext : public std::enable_shared_from_this<ReversibleContext> {
 public:
  /// Runs the sequence's forward pass with a new context, and returns its output.
  static at::Tensor run_forward(const ReversibleSequence& sequence, const at::Tensor& input);

  explicit ReversibleContext(const ReversibleSequence& sequence);

 private:
  using Kept = std::vector<torch_ext::UnpackHook>;

  /// Holds a call that can be repeated. It has no region if checkpointing is off.
  struct Repeatable {
    std::shared_ptr<activation::CheckpointedRegion> region;
    std::shared_ptr<at::Tensor> result;

    at::Tensor again(State arguments, bool refill) const;
  };

  struct Step {
    /// The inputs get these layouts back, because random masks depend on the layout.
    std::vector<torch_ext::Geometry> shapes;
    at::Tensor sample;
    Kept inputs{};  ///< empty unless they are kept
    /// Returns the step's inputs, given its outputs, and the inputs themselves if they were kept.
    std::function<State(const Step&, const State& outputs, State inputs, bool refill)> undo{};
  };

  void begin_step(bool keeps);
  void end_step(State outputs, decltype(Step::undo) undo);
  std::pair<at::Tensor, Repeatable> call(
      const std::string& name, torch::nn::Module* module, State arguments,
      const std::function<at::Tensor(std::span<const at::Tensor>)>& function);
  void add_half(const Coupling& coupling, size_t branch, const std::string& name, bool keeps);
  void add_module(const Block& block, const std::string& name, bool keeps);
  void regroup(std::optional<int64_t> dim);
  Kept keep(const State& state) const;

  void rewind_to(size_t step);

  bool recomputes_ = activation::should_recompute();
  const torch_ext::PackHook* outer_ = torch_ext::current_pass().pack_hook;
  at::ScalarType type_ = at::kFloat;  // of the sequence's input
  std::optional<int64_t> dim_;        // along which the state is split into halves
  State state_;                       // after `position_` steps
  size_t position_ = 0;
  std::vector<Step> steps_;
  bool is_needed_ = false;  // whether backward needs any of the regions
  Kept end_;
  ReconstructionError error_;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::reversible
