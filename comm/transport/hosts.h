#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deepshard::comm {

/// Records which ranks share a host, in any numbers and any order. Every rank has one agent on each
/// other host: the only rank there that exchanges its chunk with it over the network. The rank is
/// called a client of that agent.
class Hosts {
 public:
  /// Ranks with equal names share a host. Hosts are numbered in the order of their first ranks.
  explicit Hosts(std::span<const int64_t> names);

  int count() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& members(int host) const { return members_[host]; }

  /// Returns the agent of `rank` on `host`. On its own host, a rank is its own agent. The other
  /// hosts' ranks are assigned to a host's ranks in turn.
  int agent(int host, int rank) const { return members_[host][turn(host, rank)]; }
  /// Returns the index of the agent of `rank` among the members of `host`.
  int turn(int host, int rank) const;
  /// Returns the ranks whose agent is `rank`, starting with `rank` itself.
  std::vector<int> clients(int rank) const;

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> members_;
};

}  // namespace deepshard::comm
