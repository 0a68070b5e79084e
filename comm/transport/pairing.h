#pragma once

#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Collective. Throws Error unless each rank's send meets a receive of the same size and type, and
/// the reverse. MPI and NCCL would hang, or cut the message short.
void require_pairs(Transport& host, const at::Tensor& sent, int to, const at::Tensor& received,
                   int from);

}  // namespace deepshard::comm
