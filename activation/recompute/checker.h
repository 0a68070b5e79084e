#pragma once

#include <deepshard/activation/recompute/tracing_mode.h>

namespace deepshard::activation {

/// The outside tensors as they were before the first pass. Writes to them reach no one.
class MutatedInputCopies {
 public:
  explicit MutatedInputCopies(const OpTrace& trace) : trace_(trace) {}

  /// For a copy whose bytes were kept elsewhere.
  void supply(const OpTrace::Copy& copy, const at::Tensor& bytes) {
    scratch_[&copy] = bytes.clone();
  }

  /// Undefined unless the tape has a copy of its storage.
  at::Tensor at(const torch_ext::Location& location);

 private:
  const OpTrace& trace_;
  std::unordered_map<const OpTrace::Copy*, at::Tensor> scratch_;
};

/// Holds a replay to the tape, and gives it the past's outside tensors and random draws.
class RecomputeChecker final : public TracingMode {
 public:
  /// The `rewound` generators are put back after the replay. Others are, after each draw.
  RecomputeChecker(const OpTrace& trace, std::span<const at::Tensor> arguments,
                   MutatedInputCopies& past, std::span<const at::Generator> rewound)
      : TracingMode(trace, arguments), trace_(trace), past_(past), rewound_(rewound) {}

  void dispatch(torch_ext::OperatorCall& call) override;

  /// Ends a replay. It is no std::exception, so that the model's own handlers let it pass.
  struct Done {};
  /// All saved tensors are back. Throws Done, now or as soon as that is safe.
  void stop_soon();
  bool is_stopping() const { return stopping_ || ended_; }

  /// From now on nothing is checked, so nothing throws out of a destructor. Writes stay harmless.
  void end() { ended_ = true; }

 private:
  void stop_if_due();
  at::Tensor meet(const at::Tensor& outside) override;
  void before_write(const at::Tensor& /*tensor*/) override {}
  void meet_filled(const at::Tensor& bytes) override;
  void step(torch_ext::OperatorCall& call, uint64_t digest) override;

  [[noreturn]] void differ(std::string_view how);

  const OpTrace& trace_;
  MutatedInputCopies& past_;
  std::span<const at::Generator> rewound_;
  torch_ext::Operator running_ = nullptr;
  size_t met_ = 0;
  size_t fills_ = 0;
  size_t steps_ = 0;
  bool in_step_ = false;
  bool stopping_ = false;
  bool ended_ = false;
};

}  // namespace deepshard::activation
