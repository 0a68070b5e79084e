#pragma once

#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// For an accelerator's tensors where NCCL cannot carry them: they pass through pinned memory and
/// `host`, and this thread waits for the copies.
std::unique_ptr<Transport> staged_transport(Transport& host);

}  // namespace deepshard::comm
