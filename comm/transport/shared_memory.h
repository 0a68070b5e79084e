#pragma once

#include <deepshard/comm/bootstrap/channel.h>

#include <memory>

namespace deepshard::comm {

/// Zeroed memory that all ranks of `channel` map. Null on all unless all can.
std::shared_ptr<std::byte> share_memory(Channel& channel, size_t wanted);

/// Links the ranks of `root` through shared memory. Null on all ranks unless all can map it.
std::unique_ptr<Channel> connect_shared(Channel& root);

}  // namespace deepshard::comm
