#include <ATen/ops/from_blob.h>
#include <deepshard/comm/transport/bruck.h>
#include <deepshard/comm/transport/hierarchical.h>
#include <deepshard/comm/transport/nccl.h>
#include <deepshard/comm/transport/selector.h>
#include <deepshard/comm/transport/shared_memory.h>
#include <deepshard/comm/transport/staged.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/accelerator.h>

#include <numeric>
#include <ranges>
#include <set>

namespace deepshard::comm {
namespace {

std::vector<int64_t> gather_one_each(Transport& transport, int64_t mine) {
  std::vector<int64_t> all(transport.size(), mine);
  transport.all_gather(at::from_blob(all.data(), {std::ssize(all)}, at::kLong));
  return all;
}

bool leave_together(Bootstrap& root) {
  root.announce_leaving();
  return std::ranges::all_of(std::views::iota(0, root.size()),
                             [&](int peer) { return root.has_left(peer); });
}

}  // namespace

TransportSelector::TransportSelector()
    : host_(single_process_transport()), host_name_("single_process") {}

TransportSelector::TransportSelector(std::unique_ptr<Bootstrap> root, std::vector<int64_t> hosts,
                                     const GroupOptions& options, CollectiveMonitor& monitor)
    : options_(options),
      monitor_(&monitor),
      root_(std::move(root)),
      host_(transport_over(*root_, root_.get())),
      host_name_(root_->name()) {
  if (options.transport == TransportType::mpi || root_->is_dry_run())
    std::iota(hosts.begin(), hosts.end(), 0);
  const Hosts connected = connect_hosts(hosts);
  control_ = transport_over(*channel(), nullptr);
  if (channel() == root_.get() && root_->size() > kMostRanksForAllPairs) {
    host_ = bruck_transport(*root_, std::move(host_), connected);
    control_ = bruck_transport(*root_, std::move(control_), connected);
  }
  root_->set_stall_handler([&monitor](const Stall& stall) { monitor.on_stall(stall); });
}

/// Returns the hosts whose ranks share memory.
Hosts TransportSelector::connect_hosts(const std::vector<int64_t>& names) {
  const int rank = root_->rank();
  Hosts hosts(names);
  if (hosts.count() == root_->size()) return hosts;
  if (hosts.count() == 1) {
    local_ = connect_shared(*root_);
  } else {
    // A rank may be late because it waits for another host. The longer timeout lets that rank fail
    // first, and name the rank that is really missing.
    const auto here = root_->split(hosts.host_of(rank), root_->timeout() + Seconds(2));
    if (here->size() > 1) local_ = connect_shared(*here);
    // Ranks that cannot share memory after all count as hosts of their own.
    hosts = Hosts(gather_one_each(*host_, local_ ? hosts.host_of(rank) : -1 - rank));
  }
  if (local_) {
    local_->set_stall_handler(
        [monitor = monitor_, members = hosts.members(hosts.host_of(rank))](Stall stall) {
          stall.peer = members[stall.peer];
          monitor->on_stall(stall);
        });
  }
  if (hosts.count() == 1 && local_) {
    host_ = transport_over(*local_, root_.get());
    host_name_ = local_->name();
  } else if (hosts.count() > 1 && hosts.count() < root_->size()) {
    host_ = hierarchical_transport(*root_, local_.get(), hosts);
    host_name_ = "hierarchical";
  }
  return hosts;
}

Transport& TransportSelector::for_device(at::Device where, size_t stream) {
  if (where.is_cpu() || !root_) return *host_;
  if (device_.is_cpu()) {
    device_ = where;
    is_nccl_ = can_use_nccl(where);
  } else if (where != device_) {
    fail("this group has carried tensors of {}, and now gets one of {}; give each rank one GPU",
         device_.str(), where.str());
  }
  std::unique_ptr<Transport>& transport = accelerator_[stream];
  if (transport) return *transport;
  transport =
      !is_nccl_ ? staged_transport(*host_)
                : nccl_transport(
                      device::accelerator_of(where)->nccl(), *host_, options_.deterministic,
                      {where, root_->timeout(), [monitor = monitor_] { monitor->poll_failures(); },
                       [monitor = monitor_, root = root_.get()](Seconds stalled) {
                         monitor->watch_device(stalled, *root);
                       },
                       [root = root_.get()] { return leave_together(*root); }});
  chosen_[stream] = transport.get();
  return *transport;
}

/// NCCL refuses ranks that share a GPU, unless NCCL_HOSTID makes it take them for different hosts.
bool TransportSelector::can_use_nccl(at::Device where) const {
  if (options_.transport != TransportType::automatic && options_.transport != TransportType::nccl)
    return false;
  if (root_->is_dry_run()) return true;
  const device::Accelerator* accelerator = device::accelerator_of(where);
  const char* const host = std::getenv("NCCL_HOSTID");
  const size_t gpu_id =
      accelerator == nullptr
          ? 0
          : std::hash<std::string>()(accelerator->device_info(where.index()).identity +
                                     (host != nullptr ? host : ""));
  const std::vector<int64_t> all = gather_one_each(*host_, static_cast<int64_t>(gpu_id));
  const std::set distinct(all.begin(), all.end());
  return distinct.size() == all.size() && !distinct.contains(0);
}

std::string_view TransportSelector::name(at::Device where) const {
  return !where.is_cpu() && is_nccl_ ? "nccl" : host_name_;
}

void TransportSelector::check() const {
  for (const Transport* transport : chosen_) {
    if (transport != nullptr) transport->check();
  }
}

void TransportSelector::abort() const {
  for (Transport* transport : chosen_) {
    if (transport != nullptr) transport->abort();
  }
}

}  // namespace deepshard::comm
