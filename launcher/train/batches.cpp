#include <deepshard/launcher/train/batches.h>

#include <cmath>
#include <queue>

namespace deepshard::launcher {
namespace {

int64_t steps_for(int64_t samples, int64_t batch) { return (samples + batch - 1) / batch; }

/// Returns a position as a number of steps. A resumed run may have got there with another batch.
int64_t as_steps(const Epochs& epochs, int64_t position) {
  const int64_t left = epochs.samples - position % epochs.samples;
  return (position / epochs.samples + 1) * steps_for(epochs.samples, epochs.batch) -
         steps_for(left, epochs.batch);
}

}  // namespace

int64_t Epochs::steps_until(double epochs, int64_t position) const {
  // 0.1 x 30 is a little more than 3.
  const double all =
      std::ceil(epochs * static_cast<double>(steps_for(samples, batch)) * (1 - 1e-12));
  return std::max<int64_t>(0, static_cast<int64_t>(all) - as_steps(*this, position));
}

double Epochs::reached(int64_t position, int64_t steps) const {
  return static_cast<double>(as_steps(*this, position) + steps) /
         static_cast<double>(steps_for(samples, batch));
}

std::vector<Samples> divide_samples(Samples samples, int64_t slots, int64_t micro,
                                    const Workload& work) {
  std::vector<Samples> parts(slots);
  if (work.layout != Workload::Layout::uniform)
    std::ranges::stable_sort(samples, std::greater(), work.length_of);
  if (work.layout != Workload::Layout::packed) {
    for (int64_t i = 0; i < std::ssize(samples); ++i) parts[i / micro].push_back(samples[i]);
    return parts;
  }
  using Load = std::pair<int64_t, int64_t>;  // the tokens, and the slot
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t slot = 0; slot < slots; ++slot) lightest.emplace(0, slot);
  for (const int64_t sample : samples) {
    const auto [tokens, slot] = lightest.top();
    lightest.pop();
    parts[slot].push_back(sample);
    lightest.emplace(tokens + work.length_of(sample), slot);
  }
  return parts;
}

}  // namespace deepshard::launcher
