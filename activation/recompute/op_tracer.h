#pragma once

#include <deepshard/activation/recompute/tracing_mode.h>
#include <deepshard/torch_ext/identity.h>

namespace deepshard::activation {

/// Records a region's forward pass in an op trace, without changing what the pass does.
class OpTracer final : public TracingMode {
 public:
  OpTracer(OpTrace& trace, std::span<const at::Tensor> arguments)
      : TracingMode(trace, arguments), trace_(trace) {}

  void dispatch(torch_ext::OperatorCall& call) override {
    TracingMode::dispatch(call);
    trace_.differentiates = has_differentiated();
  }

  void note_saved(const at::Tensor& tensor);

 private:
  at::Tensor on_outside_tensor(const at::Tensor& outside) override;
  void before_write(const at::Tensor& tensor) override;
  void on_filled_tensor(const at::Tensor& bytes) override { trace_.fills.push_back(bytes.clone()); }
  void step(torch_ext::OperatorCall& call, uint64_t digest) override;

  OpTrace::Copy& copy_storage(const at::Tensor& tensor);

  OpTrace& trace_;
  std::unordered_map<torch_ext::StorageId, torch_ext::WeakStorage> saved_;
};

}  // namespace deepshard::activation
