#pragma once

#include <deepshard/comm/transport/nccl_communicator.h>

namespace deepshard::comm {

/// Collective over `host`. Returns a transport over NCCL. Each rank must have its own GPU.
std::unique_ptr<Transport> nccl_transport(device::Nccl& nccl, Transport& host,
                                          Communicator::Options options);

}  // namespace deepshard::comm
