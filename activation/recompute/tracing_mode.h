#pragma once

#include <deepshard/activation/recompute/op_trace.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>

#include <span>
#include <unordered_set>

namespace deepshard::activation {

/// Observes the operators of a region's forward pass or recomputation. It numbers tensors in the
/// order of their appearance, so that two passes which do the same give each operator call the same
/// digest.
class TracingMode : public torch_ext::DispatchMode {
 public:
  void dispatch(torch_ext::OperatorCall& call) override;

 protected:
  /// `arguments` are the tensors that this pass uses for the op trace's arguments.
  TracingMode(const OpTrace& trace, std::span<const at::Tensor> arguments);

  /// Handles the first use of an outside tensor. Returns what this pass should use instead, if
  /// anything.
  virtual at::Tensor on_outside_tensor(const at::Tensor& outside) = 0;
  /// Is called before a write to an argument, an outside tensor or a view of either.
  virtual void before_write(const at::Tensor& tensor) = 0;
  /// Handles the first read of an `empty` CPU tensor that no operator has written, such as
  /// torch::tensor makes. `bytes` is its storage, which is small.
  virtual void on_filled_tensor(const at::Tensor& bytes) = 0;
  /// Runs one of the region's operator calls.
  virtual void step(torch_ext::OperatorCall& call, uint64_t digest) = 0;

  /// Whether the region's code is running, and not a backward pass that it has started.
  bool is_region_code() const { return torch_ext::BackwardState::current().id == backward_id_; }
  bool has_differentiated() const { return differentiated_; }

  /// Swaps the tensor for its replacement, if it has one. Returns whether the tensor is known.
  bool substitute(at::Tensor& tensor) const;

 private:
  struct Known {
    torch_ext::WeakTensor name;
    uint64_t number;
    at::Tensor replacement;
  };

  void remember(const at::Tensor& tensor, uint64_t number, at::Tensor replacement = {});
  void introduce(const at::Tensor& tensor);
  uint64_t check_filled(const at::Tensor& tensor, torch_ext::Operator op, bool written);
  bool is_made_here(const at::Tensor& tensor) const;
  void note_new_memory(const at::Tensor& result, std::span<const torch_ext::WeakStorage> inputs);

  const OpTrace& trace_;
  std::span<const at::Tensor> arguments_;
  std::vector<torch_ext::Location> argument_locations_;
  int backward_id_ = torch_ext::BackwardState::current().id;
  bool differentiated_ = false;
  uint64_t next_number_;
  std::unordered_map<torch_ext::TensorId, Known> known_;
  std::unordered_map<torch_ext::StorageId, torch_ext::WeakStorage> made_here_;
  std::unordered_set<torch_ext::StorageId> unfilled_;
};

}  // namespace deepshard::activation
