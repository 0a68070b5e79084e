#pragma once

#include <deepshard/launcher/train/workload.h>

// These functions say which samples an optimizer step takes, and which rank computes each.
namespace deepshard::launcher {

using Samples = std::vector<int64_t>;

/// Steps through epochs of `samples` samples. An epoch's last step takes what is left of it.
struct Epochs {
  int64_t samples;
  int64_t batch;

  /// Returns the size of the step that starts at this position in the sample order.
  int64_t step_size(int64_t position) const {
    return std::min(batch, samples - position % samples);
  }
  /// Returns how many steps lead from a position to the end of `epochs`, which may be fractional.
  int64_t steps_until(double epochs, int64_t position) const;
  /// Returns the epochs that are done after this many further steps.
  double reached(int64_t position, int64_t steps) const;
};

/// Divides samples among `slots` micro-batches, of which the last ones may stay empty. Uniform
/// samples keep their order, `micro` to each. Padded ones join those of similar lengths. Packed
/// ones are spread so that each slot gets about as many tokens, and no more than `micro` of the
/// longest would give it.
std::vector<Samples> divide_samples(Samples samples, int64_t slots, int64_t micro,
                                    const Workload& work);

}  // namespace deepshard::launcher
