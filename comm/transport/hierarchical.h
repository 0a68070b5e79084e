#pragma once

#include <deepshard/comm/transport/hosts.h>
#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Shared memory within each host, and MPI between them, so that a chunk crosses the network once
/// for each host rather than for each rank. `near` links this host's ranks, and is null for one.
std::unique_ptr<Transport> hierarchical_transport(Bootstrap& root, Channel* near, Hosts hosts);

}  // namespace deepshard::comm
