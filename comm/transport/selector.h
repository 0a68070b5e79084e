#pragma once

#include <deepshard/comm/monitor.h>
#include <deepshard/comm/transport/transport.h>
#include <deepshard/config_schemas/config.h>

#include <atomic>

namespace deepshard::comm {

/// Chooses and owns the channels and transports of one group.
class TransportSelector {
 public:
  /// Makes the selector of a single process.
  TransportSelector();
  /// Collective. `hosts` has a name for each rank's host.
  TransportSelector(std::unique_ptr<Bootstrap> root, std::vector<int64_t> hosts,
                    TransportType wanted, CollectiveMonitor& monitor);

  /// Returns the group's bootstrap channel, or null for a single process.
  Bootstrap* root() const { return root_.get(); }
  /// Returns the fastest channel that connects all the ranks.
  Channel* channel() const {
    return local_ && local_->size() == root_->size() ? local_.get() : root_.get();
  }

  /// Returns the transport for CPU tensors.
  Transport& host() const { return *host_; }
  /// Returns the transport for tensors on `where`. The first call for an accelerator is collective.
  /// Throws Error for a second accelerator.
  Transport& for_device(at::Device where);

  /// Returns the transport's name, for Group::transport.
  std::string_view name(at::Device where) const;

  /// These forward to the NCCL transport, if there is one. Any thread may call them.
  void check() const;
  void abort() const;

 private:
  void connect_hosts(std::vector<int64_t> names);
  bool can_use_nccl(at::Device where) const;

  TransportType wanted_ = TransportType::automatic;
  CollectiveMonitor* monitor_ = nullptr;
  std::unique_ptr<Bootstrap> root_;
  std::unique_ptr<Channel> local_;  // this host's ranks, through shared memory
  std::unique_ptr<Transport> host_;
  std::string_view host_name_;
  std::unique_ptr<Transport> accelerator_;
  at::Device device_ = at::kCPU;
  std::atomic<Transport*> nccl_ = nullptr;
};

}  // namespace deepshard::comm
