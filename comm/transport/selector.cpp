#include <ATen/ops/from_blob.h>
#include <deepshard/comm/transport/hierarchical.h>
#include <deepshard/comm/transport/nccl.h>
#include <deepshard/comm/transport/selector.h>
#include <deepshard/comm/transport/shared_memory.h>
#include <deepshard/comm/transport/staged.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/accelerator.h>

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
                                     TransportType wanted, CollectiveMonitor& monitor)
    : wanted_(wanted),
      monitor_(&monitor),
      root_(std::move(root)),
      host_(transport_over(*root_, root_.get())),
      host_name_(root_->name()) {
  if (wanted != TransportType::mpi) connect_hosts(std::move(hosts));
  root_->set_stall_handler([&monitor](const Stall& stall) { monitor.on_stall(stall); });
}

void TransportSelector::connect_hosts(std::vector<int64_t> names) {
  const int rank = root_->rank();
  Hosts hosts(names);
  if (hosts.count() == root_->size()) return;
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
    host_ = hierarchical_transport(*root_, local_.get(), std::move(hosts));
    host_name_ = "hierarchical";
  }
}

Transport& TransportSelector::for_device(at::Device where) {
  if (where.is_cpu() || !root_) return *host_;
  if (accelerator_ && where != device_) {
    fail("this group has carried tensors of {}, and now gets one of {}; give each rank one GPU",
         device_.str(), where.str());
  }
  if (accelerator_) return *accelerator_;
  device_ = where;
  if (!can_use_nccl(where)) return *(accelerator_ = staged_transport(*host_));
  accelerator_ =
      nccl_transport(device::accelerator_of(where)->nccl(), *host_,
                     {where, root_->timeout(), [monitor = monitor_] { monitor->poll_failures(); },
                      [root = root_.get()] { return leave_together(*root); }});
  nccl_ = accelerator_.get();
  return *accelerator_;
}

/// NCCL refuses ranks that share a GPU, unless NCCL_HOSTID makes it take them for different hosts.
bool TransportSelector::can_use_nccl(at::Device where) const {
  if (wanted_ != TransportType::automatic && wanted_ != TransportType::nccl) return false;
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
  return !where.is_cpu() && nccl_ != nullptr ? "nccl" : host_name_;
}

void TransportSelector::check() const {
  if (const Transport* nccl = nccl_) nccl->check();
}

void TransportSelector::abort() const {
  if (Transport* nccl = nccl_) nccl->abort();
}

}  // namespace deepshard::comm
