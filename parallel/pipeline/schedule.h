#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// What each stage does in a batch, as plain data.
//
// The order of transfers: all stages take theirs in one common order, that of a simulated run. So
// none can deadlock, even if every send waits for its receive and all share one stream.
namespace deepshard::pipeline {

/// Activations travel along it, and their gradients back.
struct Link {
  int from;
  int to;

  auto operator<=>(const Link&) const = default;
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

/// `links` has every pair of neighbours, and those that skips join.
Schedule make_schedule(Order order, int stages, int64_t micro_batches, std::span<const Link> links);

/// Plays it with sends that wait for their receives. Returns why it stops short, or reads what is
/// not there yet; empty if it is sound.
std::string find_fault(const Schedule& schedule, std::span<const Link> links);

/// The share of a batch for which equal stages stand idle, on free links.
double ideal_bubble(int stages, int64_t micro_batches);

}  // namespace deepshard::pipeline
