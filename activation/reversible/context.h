#pragma once

#include <deepshard/activation/recompute/region.h>
#include <deepshard/activation/reversible/drift.h>

namespace deepshard::reversible {

/// One forward pass of a sequence, which backward walks from its end. Each branch is a recomputed
/// region, whose replay gives both what backward needs and the way to the step before. It lives as
/// long as anything that those have saved.
class ReversibleContext : public std::enable_shared_from_this<ReversibleContext> {
 public:
  static at::Tensor lay(const ReversibleSequence& sequence, const at::Tensor& input);

  explicit ReversibleContext(const ReversibleSequence& sequence);

 private:
  using Kept = std::vector<torch_ext::UnpackHook>;

  /// A call that can be made again. Without recompute, it has no region.
  struct Repeatable {
    std::shared_ptr<activation::CheckpointedRegion> region;
    std::shared_ptr<at::Tensor> result;

    at::Tensor again(Streams arguments, bool refill) const;
  };

  struct Step {
    std::vector<torch_ext::Geometry>
        shapes;  ///< of its inputs, on whose layout random masks depend
    at::Tensor sample;
    Kept inputs{};  ///< empty unless they are kept
    /// From its outputs, and its inputs if they are kept, to its inputs.
    std::function<Streams(const Step&, const Streams& outputs, Streams inputs, bool refill)> undo{};
  };

  void begin_step(bool keeps);
  void end_step(Streams outputs, decltype(Step::undo) undo);
  std::pair<at::Tensor, Repeatable> call(
      const std::string& name, torch::nn::Module* module, Streams arguments,
      const std::function<at::Tensor(std::span<const at::Tensor>)>& function);
  void add_half(const Coupling& coupling, size_t branch, const std::string& name, bool keeps);
  void add_module(const Block& block, const std::string& name, bool keeps);
  void regroup(std::optional<int64_t> dim);
  Kept keep(const Streams& streams) const;

  void rewind_to(size_t step);

  bool recomputes_ = activation::should_recompute();
  const torch_ext::PackHook* outer_ = torch_ext::current_pass().pack_hook;
  at::ScalarType type_ = at::kFloat;  // of the sequence's input
  std::optional<int64_t> dim_;        // along which the streams are halves
  Streams streams_;                   // after `position_` steps
  size_t position_ = 0;
  std::vector<Step> steps_;
  bool is_needed_ = false;  // by backward
  Kept end_;
  ReconstructionError error_;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::reversible
