#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// A simulated accelerator, for testing device logic without one. It computes on the CPU. Its
// asynchronous copies run only when something waits for them, its fresh and freed memory is
// poisoned, and any two accesses that no event orders are recorded as a fault.
namespace deepshard::testing::sim {

/// Once, before any backward pass. If `shared`, all processes claim to have the same GPU.
void install(bool shared);

inline c10::Device device() { return {c10::kPrivateUse1, 0}; }

/// The unordered accesses since the last call.
std::vector<std::string> take_faults();

struct Usage {
  int64_t live = 0;
  int64_t peak = 0;
  int64_t allocations = 0;
};
/// Of device memory, or of pinned host memory. Restarts `peak` and `allocations`.
Usage take_usage(bool pinned = false);

/// How often the host has waited for the whole device.
int64_t device_synchronizations();

/// How often the host has waited for work that was queued since the last call.
int64_t take_stalls();

/// What befalls the work of this process's next NCCL call. It then never ends, and leaves NaN. With
/// `missing_peer`, the launch does not wait for the other ranks', as real NCCL's does not.
enum class Mishap { network_error, silence, missing_peer };
void arrange(Mishap mishap);

/// Whether NCCL_LAUNCH_ORDER_IMPLICIT has an effect, as it has by default. Set it before a group's
/// first call.
void set_implicit_launch_order(bool on);

/// The default is 90.
void set_compute_capability(int value);

/// Streams are numbered, the default one 0. Waits that `dropped` picks are left out, as if the
/// engine had forgotten them. An empty function restores them.
void drop_waits(std::function<bool(int waiter, int awaited)> dropped);

}  // namespace deepshard::testing::sim
