#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deepshard::comm {

/// Which ranks share a host, in any numbers and any order. On each host, one rank is the agent of
/// each of the others: it alone exchanges that rank's chunk with it over the network.
class Hosts {
 public:
  /// Ranks with equal names share a host. Hosts are numbered in the order of their first ranks.
  explicit Hosts(std::span<const int64_t> names);

  int count() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& members(int host) const { return members_[host]; }

  /// On its own host, a rank is its own agent. A host's ranks take the others in turn.
  int agent(int host, int rank) const { return members_[host][turn(host, rank)]; }
  /// That agent's place among the members.
  int turn(int host, int rank) const;
  /// The ranks whose agent it is, itself first.
  std::vector<int> clients(int rank) const;

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> members_;
};

}  // namespace deepshard::comm
