#include <deepshard/comm/transport/hosts.h>

#include <algorithm>
#include <map>

namespace deepshard::comm {

Hosts::Hosts(std::span<const int64_t> names) {
  std::map<int64_t, int> numbers;
  for (const int64_t name : names) {
    const auto [number, added] = numbers.try_emplace(name, count());
    if (added) members_.emplace_back();
    members_[number->second].push_back(static_cast<int>(host_of_.size()));
    host_of_.push_back(number->second);
  }
}

int Hosts::turn(int host, int rank) const {
  const std::vector<int>& here = members_[host];
  const auto before = static_cast<int>(std::ranges::lower_bound(here, rank) - here.begin());
  return host_of_[rank] == host ? before : (rank - before) % static_cast<int>(here.size());
}

std::vector<int> Hosts::clients(int rank) const {
  std::vector<int> ranks{rank};
  for (int other = 0; other < std::ssize(host_of_); ++other) {
    if (other != rank && agent(host_of_[rank], other) == rank) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace deepshard::comm
