#pragma once

#include <deepshard/comm/transport/nccl_communicator.h>

namespace deepshard::comm {

/// Collective over `host`. Returns a transport over NCCL. Each rank must have its own GPU. If
/// `deterministic`, sums run in rank order, and in fp32 for 16-bit values.
std::unique_ptr<Transport> nccl_transport(device::Nccl& nccl, Transport& host, bool deterministic,
                                          Communicator::Options options);

}  // namespace deepshard::comm
