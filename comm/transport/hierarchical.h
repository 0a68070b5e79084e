#pragma once

#include <deepshard/comm/transport/hosts.h>
#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Returns a transport that uses shared memory within each host and MPI between hosts, so that a
/// chunk crosses the network once for each host rather than for each rank. `local` connects this
/// host's ranks, and is null if there is only one.
std::unique_ptr<Transport> hierarchical_transport(Bootstrap& root, Channel* local, Hosts hosts);

}  // namespace deepshard::comm
