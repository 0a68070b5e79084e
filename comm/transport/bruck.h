#pragma once

#include <deepshard/comm/transport/hosts.h>
#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Up to this many ranks, each simply sends a small message to every other.
inline constexpr int kMostRanksForAllPairs = 4;

/// Returns a transport that makes small all-gathers and all-reduces with Bruck's algorithm, in
/// log2(ranks) messages for each rank. It passes all other calls on to `large`, and gives the same
/// bits as that. Sums run within each of the `hosts` first.
std::unique_ptr<Transport> bruck_transport(Bootstrap& root, std::unique_ptr<Transport> large,
                                           Hosts hosts);

}  // namespace deepshard::comm
