#pragma once

#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/ranks.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>

namespace deepshard::testing {

/// What the allocator says, rather than the engine.
inline sim::Usage take_device_usage() {
  if (!test_device().is_cpu()) return sim::take_usage();
  const auto usage = torch_ext::tensor_arena().take_usage();
  return {static_cast<int64_t>(usage.live), static_cast<int64_t>(usage.peak_live)};
}

}  // namespace deepshard::testing
