#pragma once

#include <deepshard/comm/link.h>

#include <memory>

namespace deepshard::comm {

/// Zeroed memory that all ranks of `link` map. Null on all unless all can.
std::shared_ptr<std::byte> share_memory(Link& link, size_t wanted);

/// Links the ranks of `root` through shared memory. Null on all ranks unless all can map it.
std::unique_ptr<Link> connect_shared(Link& root);

}  // namespace deepshard::comm
