#pragma once

#include <deepshard/comm/monitor.h>
#include <deepshard/comm/transport/transport.h>
#include <deepshard/config_schemas/config.h>

#include <atomic>

namespace deepshard::comm {

/// Chooses and owns the links and transports of one group.
class TransportSelector {
 public:
  /// For a single process.
  TransportSelector();
  /// Collective. `hosts` has a name for each rank's host.
  TransportSelector(std::unique_ptr<Bootstrap> root, std::vector<int64_t> hosts,
                    TransportType wanted, CollectiveMonitor& monitor);

  /// Null for a single process.
  Bootstrap* root() const { return root_.get(); }
  /// The fastest link that has all the ranks.
  Channel* channel() const {
    return near_ && near_->size() == root_->size() ? near_.get() : root_.get();
  }

  Transport& host() const { return *host_; }
  /// Collective the first time for an accelerator. Throws Error for a second accelerator.
  Transport& for_device(at::Device where);

  /// As Group::transport.
  std::string_view name(at::Device where) const;

  /// As those of Transport, on any thread.
  void check() const;
  void abort() const;

 private:
  void link_hosts(std::vector<int64_t> names);
  bool can_use_nccl(at::Device where) const;

  TransportType wanted_ = TransportType::automatic;
  CollectiveMonitor* monitor_ = nullptr;
  std::unique_ptr<Bootstrap> root_;
  std::unique_ptr<Channel> near_;  // this host's ranks, through shared memory
  std::unique_ptr<Transport> host_;
  std::string_view host_name_;
  std::unique_ptr<Transport> accelerator_;
  at::Device device_ = at::kCPU;
  std::atomic<Transport*> nccl_ = nullptr;
};

}  // namespace deepshard::comm
