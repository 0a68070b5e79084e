#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/comm/monitor.h>
#include <deepshard/comm/transport/hosts.h>
#include <deepshard/comm/transport/transport.h>

#include <array>
#include <atomic>

namespace deepshard::comm {

/// On an accelerator, each of a group's streams has a transport of its own.
inline constexpr size_t kStreamsPerGroup = 2;

/// Chooses and owns the channels and transports of one group.
class TransportSelector {
 public:
  /// Makes the selector of a single process.
  TransportSelector();
  /// Collective. `hosts` has a name for each rank's host.
  TransportSelector(std::unique_ptr<Bootstrap> root, std::vector<int64_t> hosts,
                    const GroupOptions& options, CollectiveMonitor& monitor);

  /// Returns the group's bootstrap channel, or null for a single process.
  Bootstrap* root() const { return root_.get(); }
  /// Returns the fastest channel that connects all the ranks.
  Channel* channel() const {
    return local_ && local_->size() == root_->size() ? local_.get() : root_.get();
  }

  /// Returns the transport for CPU tensors.
  Transport& host() const { return *host_; }
  /// Returns the transport over which the ranks compare their calls.
  Transport& control() const { return *control_; }
  /// Returns the transport for tensors on `where`. For an accelerator, each stream's first call is
  /// collective. Throws Error for a second accelerator.
  Transport& for_device(at::Device where, size_t stream);
  /// These tell whether a stream has its transport yet, and whether that is NCCL. Any thread may
  /// call them.
  bool has_chosen(size_t stream) const { return chosen_[stream] != nullptr; }
  bool uses_nccl(size_t stream) const { return has_chosen(stream) && is_nccl_; }

  /// Returns the transport's name, for Group::transport.
  std::string_view name(at::Device where) const;

  /// These forward to the accelerator's transports. Any thread may call them.
  void check() const;
  void abort() const;

 private:
  Hosts connect_hosts(const std::vector<int64_t>& names);
  bool can_use_nccl(at::Device where) const;

  GroupOptions options_;
  CollectiveMonitor* monitor_ = nullptr;
  std::unique_ptr<Bootstrap> root_;
  std::unique_ptr<Channel> local_;  // this host's ranks, through shared memory
  std::unique_ptr<Transport> host_;
  std::string_view host_name_;
  std::unique_ptr<Transport> control_;
  std::array<std::unique_ptr<Transport>, kStreamsPerGroup> accelerator_;
  std::array<std::atomic<Transport*>, kStreamsPerGroup> chosen_{};  // the same, for other threads
  at::Device device_ = at::kCPU;
  std::atomic<bool> is_nccl_ = false;
};

}  // namespace deepshard::comm
