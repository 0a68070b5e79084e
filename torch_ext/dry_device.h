#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>

#include <functional>

// The dry device is an accelerator whose tensors have shapes, but neither memory nor values. Its
// operators compute nothing, and a value that is read from it is 0. Each of its streams has a
// clock, which work advances and events synchronize, so running a program on it predicts that
// program's time. It knows the operators of the engine and of the built-in models.
namespace deepshard::torch_ext::dry {

struct OperatorCost {
  double flops = 0;
  c10::ScalarType type = c10::kFloat;  ///< of a matmul's operands
  double bytes = 0;                    ///< read and written
};

/// Makes the dry device this process's PrivateUse1 back end, and returns it. From now on each
/// operator takes `seconds`. No other thread may be using the device.
c10::Device install(std::function<double(const OperatorCost&)> seconds);

/// Adds an operator's time to the current stream.
void charge(const OperatorCost& cost);

/// Returns the time at which the work that is queued on the stream ends.
double clock_of(c10::Stream stream);
/// Queues work that ends at that time, unless the stream's work ends later.
void advance(c10::Stream stream, double time);

/// Registers the operators. `install` calls it.
void register_operators();

}  // namespace deepshard::torch_ext::dry
