#pragma once

#include <deepshard/comm/transport/transport.h>

namespace deepshard::comm {

/// Collective. Throws Error unless every send matches a receive of the same size and type, and
/// every receive matches a send. Otherwise MPI and NCCL would hang, or truncate the message.
void require_pairs(Transport& host, const at::Tensor& sent, int to, const at::Tensor& received,
                   int from);

}  // namespace deepshard::comm
