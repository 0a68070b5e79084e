#pragma once

#include <deepshard/comm/transport/nccl_communicator.h>

namespace deepshard::comm {

/// Collective over `host`, whose ranks must each have a GPU of their own.
std::unique_ptr<Transport> nccl_transport(device::Nccl& nccl, Transport& host,
                                          Communicator::Options options);

}  // namespace deepshard::comm
