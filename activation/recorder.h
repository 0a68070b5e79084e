#pragma once

#include <deepshard/activation/pass.h>

namespace deepshard::activation {

/// Writes a first pass to the tape, and changes nothing.
class Recorder final : public Pass {
 public:
  Recorder(Tape& tape, std::span<const at::Tensor> arguments)
      : Pass(tape, arguments), tape_(tape) {}

  void observe(device::OperatorCall& call) override {
    Pass::observe(call);
    tape_.differentiates = has_differentiated();
  }

  void note_saved(const at::Tensor& tensor);

 private:
  at::Tensor meet(const at::Tensor& outside) override;
  void before_write(const at::Tensor& tensor) override;
  void meet_filled(const at::Tensor& bytes) override { tape_.fills.push_back(bytes.clone()); }
  void step(device::OperatorCall& call, uint64_t digest) override;

  Tape::Copy& copy_storage(const at::Tensor& tensor);

  Tape& tape_;
  std::unordered_map<const c10::StorageImpl*, device::StorageName> saved_;
};

}  // namespace deepshard::activation
