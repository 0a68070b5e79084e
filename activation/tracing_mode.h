#pragma once

#include <deepshard/activation/op_trace.h>
#include <deepshard/device/saved_tensor_hooks.h>

#include <span>
#include <unordered_set>

namespace deepshard::activation {

/// Watches one pass of a region. It numbers tensors in the order of their appearance, so that two
/// passes which do the same give each operator call the same digest.
class TracingMode : public device::DispatchMode {
 public:
  void dispatch(device::OperatorCall& call) override;

 protected:
  /// `arguments` are this pass's own tensors for those on the tape.
  TracingMode(const OpTrace& trace, std::span<const at::Tensor> arguments);

  /// The first use of an outside tensor. Returns what this pass should use instead, if anything.
  virtual at::Tensor meet(const at::Tensor& outside) = 0;
  /// The tensor is, or is a view of, an argument or an outside tensor.
  virtual void before_write(const at::Tensor& tensor) = 0;
  /// The first read of an `empty` CPU tensor that no operator has written, as torch::tensor makes
  /// them. `bytes` is its storage, which is small.
  virtual void meet_filled(const at::Tensor& bytes) = 0;
  virtual void step(device::OperatorCall& call, uint64_t digest) = 0;

  bool is_own_code() const { return device::BackwardState::current().id == backward_id_; }
  bool has_differentiated() const { return differentiated_; }

  /// Replaces the tensor by its stand-in, if it has one already.
  bool substitute(at::Tensor& tensor) const;

 private:
  struct Known {
    device::WeakTensor name;
    uint64_t number;
    at::Tensor stand_in;
  };

  void remember(const at::Tensor& tensor, uint64_t number, at::Tensor stand_in = {});
  void introduce(const at::Tensor& tensor);
  uint64_t check_filled(const at::Tensor& tensor, device::Operator op, bool written);
  bool is_made_here(const at::Tensor& tensor) const;
  void note_new_memory(const at::Tensor& result, std::span<const device::WeakStorage> inputs);

  const OpTrace& trace_;
  std::span<const at::Tensor> arguments_;
  std::vector<device::Location> argument_locations_;
  int backward_id_ = device::BackwardState::current().id;
  bool differentiated_ = false;
  uint64_t next_number_;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::unordered_map<const c10::StorageImpl*, device::WeakStorage> made_here_;
  std::unordered_set<const c10::StorageImpl*> unfilled_;
};

}  // namespace deepshard::activation
