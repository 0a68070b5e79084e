#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// A schedule lists what each stage does in a batch, as plain data.
//
// The order of transfers: all stages make their transfers in one common order, that of a simulated
// run. So they cannot deadlock, even if every send waits for its receive and all share one stream.
namespace deepshard::pipeline {

/// A pair of stages that communicate. Activations go from `from` to `to`, and their gradients go
/// back.
struct StagePair {
  int from;
  int to;

  auto operator<=>(const StagePair&) const = default;
};

struct Action {
  enum class Op { forward, backward, send, receive };

  Op op;
  int64_t micro;
  int peer = -1;  ///< the other stage of a transfer

  bool operator==(const Action&) const = default;
};

using Schedule = std::vector<std::vector<Action>>;  ///< by stage

enum class Order { one_f_one_b, gpipe, one_at_a_time, forward_only };

/// Returns every stage's actions. `links` has every pair of neighbouring stages, and the pairs that
/// skip connections join.
Schedule make_schedule(Order order, int stages, int64_t micro_batches,
                       std::span<const StagePair> links);

/// Simulates the schedule with sends that wait for their receives. Returns a description of the
/// action that deadlocks or comes before its inputs, or an empty string if the schedule is valid.
std::string validate_schedule(const Schedule& schedule, std::span<const StagePair> links);

/// Returns the fraction of a batch for which equal stages wait, if transfers take no time.
double ideal_bubble(int stages, int64_t micro_batches);

}  // namespace deepshard::pipeline
