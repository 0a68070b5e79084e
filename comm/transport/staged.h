#pragma once

#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Returns a transport for an accelerator's tensors where NCCL cannot be used. The tensors pass
/// through pinned memory and `host`, and the calling thread waits for the copies.
std::unique_ptr<Transport> staged_transport(Transport& host);

}  // namespace deepshard::comm
