#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <string>

namespace c10 {
class OperatorHandle;
}

namespace deepshard::torch_ext {

class DispatchMode;

using Operator = const c10::FunctionSchema*;

/// Returns the operator's name, such as "aten::mm".
const std::string& name_of(Operator op);
/// Whether the operator only uses its tensors' shapes, or makes views of them.
bool reads_no_data(Operator op);
/// Whether the operator is an LSTM, a GRU or a plain RNN, or one step of one.
bool is_recurrent(Operator op);

/// One call of an operator, on its way through the dispatch modes.
class OperatorCall {
 public:
  /// The arguments are the top of the stack. `redispatch` replaces them by LibTorch's results.
  OperatorCall(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
               std::span<DispatchMode* const> modes, c10::function_ref<void()> redispatch);

  Operator op() const;
  /// Returns the arguments, which a mode may replace, or the results once the call has run.
  std::span<c10::IValue> values() const { return std::span(stack_).subspan(first_); }
  /// Returns a hash of every argument but the tensors.
  uint64_t digest() const;
  /// Returns the argument of that name, if it is a real number or a flag.
  std::optional<double> number(std::string_view name) const;
  /// Returns the generator that the operator draws from, if it is random.
  std::optional<at::Generator> generator() const;
  /// Calls `visit` with each tensor argument, which it may replace, and with whether the operator
  /// may write to it.
  void for_each_input(c10::function_ref<void(at::Tensor&, bool written)> visit) const;
  void for_each_result(c10::function_ref<void(const at::Tensor&)> visit) const;

  /// Passes the call on to the next mode, or after the last one to LibTorch.
  void run();
  /// Supplies the operator's single result, instead of calling `run`.
  void set_result(at::Tensor result) const;
  void set_results(std::vector<at::Tensor> results) const;

 private:
  const c10::OperatorHandle& handle_;
  torch::jit::Stack& stack_;
  size_t first_;
  std::span<DispatchMode* const> modes_;  // the modes that have yet to see the call
  c10::function_ref<void()> redispatch_;
};

}  // namespace deepshard::torch_ext
