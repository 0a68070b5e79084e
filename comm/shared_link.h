#pragma once

#include <deepshard/comm/link.h>

#include <memory>

namespace deepshard::comm {

/// Links the ranks of `root` through shared memory. Null on all ranks unless all can map it.
std::unique_ptr<Link> connect_shared(Link& root);

}  // namespace deepshard::comm
