#pragma once

#include <deepshard/activation/recompute/tracing_mode.h>

namespace deepshard::activation {

/// Provides the outside tensors (see OpTrace) as they were before the forward pass. Writes to these
/// copies do not reach the real tensors.
class MutatedInputCopies {
 public:
  explicit MutatedInputCopies(const OpTrace& trace) : trace_(trace) {}

  /// Provides the bytes of a copy that were stored outside the op trace.
  void supply(const OpTrace::Copy& copy, const at::Tensor& bytes) {
    scratch_[&copy] = bytes.clone();
  }

  /// Returns the tensor's earlier value. It is undefined unless the op trace has a copy of its
  /// storage.
  at::Tensor at(const torch_ext::Location& location);

 private:
  const OpTrace& trace_;
  std::unordered_map<const OpTrace::Copy*, at::Tensor> scratch_;
};

/// Checks a recomputation against the op trace, and gives it the outside tensors and random draws
/// of the forward pass.
class RecomputeChecker final : public TracingMode {
 public:
  /// The caller restores the `rewound` generators after the recomputation. The checker restores any
  /// other after each draw.
  RecomputeChecker(const OpTrace& trace, std::span<const at::Tensor> arguments,
                   MutatedInputCopies& originals, std::span<const at::Generator> rewound)
      : TracingMode(trace, arguments), trace_(trace), originals_(originals), rewound_(rewound) {}

  void dispatch(torch_ext::OperatorCall& call) override;

  /// This is thrown to end a recomputation early. It is not a std::exception, so that the model's
  /// handlers let it pass.
  struct Done {};
  /// Notes that all saved tensors have been recomputed. Throws Done, now or as soon as that is
  /// safe.
  void stop_soon();
  bool is_stopping() const { return stopping_ || ended_; }

  /// Returns whether it has thrown to end the recomputation.
  bool has_stopped() const { return has_stopped_; }
  /// Stops checking, so that nothing throws out of a destructor. Writes still go to the copies.
  void end() { ended_ = true; }

 private:
  void stop_if_due();
  at::Tensor on_outside_tensor(const at::Tensor& outside) override;
  void before_write(const at::Tensor& /*tensor*/) override {}
  void on_filled_tensor(const at::Tensor& bytes) override;
  void step(torch_ext::OperatorCall& call, uint64_t digest) override;

  [[noreturn]] void fail_mismatch(std::string_view how);

  const OpTrace& trace_;
  MutatedInputCopies& originals_;
  std::span<const at::Generator> rewound_;
  torch_ext::Operator running_ = nullptr;
  size_t outside_seen_ = 0;
  size_t fills_ = 0;
  size_t steps_ = 0;
  bool in_step_ = false;
  bool stopping_ = false;
  bool ended_ = false;
  bool has_stopped_ = false;
};

}  // namespace deepshard::activation
