#pragma once

#include <deepshard/comm/bootstrap/channel.h>

#include <memory>

namespace deepshard::comm {

/// Returns zeroed memory that all ranks of `channel` map. If any rank cannot, all get null.
std::shared_ptr<std::byte> share_memory(Channel& channel, size_t wanted);

/// Connects the ranks of `root` through shared memory. If any rank cannot map it, all get null.
std::unique_ptr<Channel> connect_shared(Channel& root);

}  // namespace deepshard::comm
