#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>
#include <vector>

namespace c10 {
struct FunctionSchema;
}

namespace deepshard::device {

/// Order matters, and every bit of `value` reaches the whole result.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  uint64_t x = (digest ^ value) * 0x9E3779B97F4A7C15 + 1;
  x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93;
  return x ^ (x >> 32);
}

using Operator = const c10::FunctionSchema*;
const std::string& name_of(Operator op);

/// Whether it only uses its tensors' shapes, or makes views of them.
bool reads_no_data(Operator op);

/// Whether it is an LSTM, a GRU or a plain RNN, or one step of one.
bool is_recurrent(Operator op);

/// A call of an operator as the program made it: above autocast and autograd, and without the
/// operators that it calls in turn.
class OperatorCall {
 public:
  virtual ~OperatorCall() = default;

  virtual Operator op() const = 0;
  /// Of every argument but the tensors.
  virtual uint64_t digest() const = 0;
  /// Before the run: its argument of that name, if that is a real number or a flag.
  virtual std::optional<double> number(std::string_view name) const = 0;
  /// What it draws from, if it is random.
  virtual std::optional<at::Generator> generator() const = 0;

  /// `visit` may replace the tensor. It learns whether the operator may write to it.
  virtual void for_each_input(c10::function_ref<void(at::Tensor&, bool written)> visit) = 0;
  virtual void run() = 0;
  virtual void for_each_result(c10::function_ref<void(const at::Tensor&)> visit) = 0;
};

class DispatchMode {
 public:
  virtual ~DispatchMode() = default;
  /// Runs the call, or throws. Operators that it uses itself are not watched.
  virtual void dispatch(OperatorCall& call) = 0;
};

/// One watcher may come before all others, on every thread that has a scope. That includes
/// autograd's threads, in a backward pass that began inside one.
void set_first_watcher(DispatchMode& watcher);

/// A scope for that watcher alone.
class FirstWatcherScope {
 public:
  FirstWatcherScope();
  ~FirstWatcherScope();
  FirstWatcherScope(const FirstWatcherScope&) = delete;
  FirstWatcherScope& operator=(const FirstWatcherScope&) = delete;

 private:
  bool included_before_;
  bool excluded_before_;
};

/// While one lives, this thread's operators pass through the present watchers and then `watcher`.
class DispatchModeGuard {
 public:
  explicit DispatchModeGuard(DispatchMode& watcher);
  ~DispatchModeGuard();
  DispatchModeGuard(const DispatchModeGuard&) = delete;
  DispatchModeGuard& operator=(const DispatchModeGuard&) = delete;

 private:
  FirstWatcherScope first_;
};

/// While one lives, the present watchers see nothing.
class NoDispatchGuard {
 public:
  NoDispatchGuard();
  ~NoDispatchGuard();
  NoDispatchGuard(const NoDispatchGuard&) = delete;
  NoDispatchGuard& operator=(const NoDispatchGuard&) = delete;

 private:
  std::vector<DispatchMode*> suspended_;
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

/// Tells the watchers that this flat tensor is about to be written through raw memory.
void declare_write(const at::Tensor& flat);

}  // namespace deepshard::device
