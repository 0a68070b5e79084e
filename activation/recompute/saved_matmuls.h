#pragma once

#include <deepshard/activation/store/store.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <deque>

namespace deepshard::activation {

/// A dispatch mode for the `matmul` level. It saves the outputs of a region's matmuls, convolutions
/// and attention, and the recomputation reuses them.
class SavedMatmuls final : public torch_ext::DispatchMode {
 public:
  enum class Use {
    selective,  ///< for selective activation checkpointing
    /// For the output head, which is the first to need its outputs in backward. Holding them until
    /// then raises no peak, unless several heads do. So a head saves nothing while another holds
    /// any.
    head,
  };

  /// `store` counts the memory, and may be null.
  SavedMatmuls(Use use, const ActivationStore* store) : use_(use), store_(store) {}

  void dispatch(torch_ext::OperatorCall& call) override;
  bool has_next_result() const override {
    return recomputing_ && !calls_.empty() && !calls_.front().outputs.empty();
  }

  /// Returns a mode that gives the outputs back in order. A second recomputation finds none.
  SavedMatmuls take();
  bool empty() const { return calls_.empty(); }
  int64_t bytes() const;

 private:
  struct Call {
    std::vector<at::Tensor> outputs;  ///< empty if they could not be saved
    std::vector<device::MemoryTracker::TrackedBytes> tracked;
    std::shared_ptr<void> held_head;
  };

  Use use_;
  const ActivationStore* store_;
  std::deque<Call> calls_;
  bool recomputing_ = false;
};

}  // namespace deepshard::activation
