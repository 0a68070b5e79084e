#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <deepshard/device/tuning.h>

#include <functional>
#include <span>
#include <vector>

namespace deepshard::device {

/// What an operator's result depends on besides its arguments: the default random generators,
/// grad mode, autocast and tuning.
class AmbientState {
 public:
  /// Captures this thread's, with the generators of the CPU and of the devices of `tensors`.
  explicit AmbientState(std::span<const at::Tensor> tensors);

  /// Runs `work` under the captured state, then puts the present one back.
  void revisit(const std::function<void()>& work) const;

 private:
  at::ThreadLocalState thread_;
  Tuning tuning_ = current_tuning();
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace deepshard::device
