#include <deepshard/comm/bootstrap/rendezvous.h>
#include <deepshard/comm/work.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/streams.h>
#include <deepshard/engine/estimate/dry_run.h>
#include <deepshard/torch_ext/dry_device.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <numeric>
#include <set>

namespace deepshard::engine {
namespace {

namespace dry = torch_ext::dry;

// These are assumptions. docs/design/dry-run.md compares their result with published runs.
constexpr double kMatmulEfficiency = 0.7;
constexpr double kBandwidthEfficiency = 0.8;  // of memory, and of the links
constexpr double kLaunchSeconds = 3e-6;       // the least that a kernel takes
constexpr double kLinkHopSeconds = 1e-6;
constexpr double kNetworkHopSeconds = 5e-6;

struct DryState {
  DryRun::Options options{};
  std::mutex mutex;
  DryTotals totals;
  std::vector<int> last_broadcast;     // the ranks of the group in which NCCL's id was last sent
  std::array<double, 2> busy_until{};  // the links within the host, and the network
};

DryState& dry_state() {
  static auto* const state = new DryState;
  return *state;
}

double operator_seconds(const dry::OperatorCost& cost) {
  DryState& state = dry_state();
  const Gpu& gpu = state.options.cluster.gpu;
  const size_t size = c10::elementSize(cost.type);
  const double peak = size >= 4   ? state.options.fp32_flops
                      : size == 2 ? gpu.half_flops
                                  : gpu.fp8_flops;
  const double seconds = std::max({kLaunchSeconds, cost.flops / peak / kMatmulEfficiency,
                                   cost.bytes / gpu.memory_bandwidth / kBandwidthEfficiency});
  const c10::Device where(c10::kPrivateUse1, 0);
  if (device::current_stream(where) == c10::Stream(c10::Stream::DEFAULT, where)) {
    const std::scoped_lock lock(state.mutex);
    state.totals.compute_seconds += seconds;
  }
  return seconds;
}

/// A channel on which every other rank sends what this one does.
class EchoChannel final : public comm::Bootstrap {
 public:
  EchoChannel(std::vector<int> members, comm::Seconds timeout)
      : Bootstrap(0, static_cast<int>(members.size()), timeout), members_(std::move(members)) {}

  std::string_view name() const override { return "dry_run"; }
  bool is_dry_run() const override { return true; }
  bool supports_async() const override { return true; }
  void announce_leaving() override { has_left_ = true; }
  bool has_left(int /*peer*/) override { return has_left_; }
  void post(int /*peer*/, std::string /*message*/) override {}
  std::optional<std::string> collect() override { return std::nullopt; }

  std::span<const std::byte* const> exchange(const comm::Round& round) override {
    const std::scoped_lock lock(dry_state().mutex);
    dry_state().totals.control_messages += size() - 1;
    if (round.only_sender) dry_state().last_broadcast = members_;
    messages_.assign(size(), round.data);
    return messages_;
  }

  void batch_send_recv(std::span<const comm::P2POp> sends, std::span<const comm::P2POp> receives,
                       std::shared_ptr<const void> /*memory*/) override {
    for (size_t i = 0; i < receives.size(); ++i)
      std::memcpy(receives[i].data, sends[i].data, receives[i].bytes);
    const std::scoped_lock lock(dry_state().mutex);
    dry_state().totals.control_messages += static_cast<double>(sends.size());
  }

  std::unique_ptr<Bootstrap> split(int /*color*/, comm::Seconds timeout) override {
    return std::make_unique<EchoChannel>(members_, timeout);
  }

  std::unique_ptr<Bootstrap> subgroup(std::span<const int> ranks, comm::Seconds timeout) override {
    std::vector<int> members;
    for (const int rank : ranks) members.push_back(members_[rank]);
    return std::make_unique<EchoChannel>(std::move(members), timeout);
  }

 private:
  std::vector<int> members_;  // as ranks of the job
  std::vector<const std::byte*> messages_;
  std::atomic<bool> has_left_ = false;
};

class EchoRendezvous final : public comm::Rendezvous {
 public:
  std::unique_ptr<comm::Bootstrap> connect(comm::Seconds timeout) override {
    std::vector<int> members(dry_state().options.ranks);
    std::iota(members.begin(), members.end(), 0);
    return members.size() > 1 ? std::make_unique<EchoChannel>(members, timeout) : nullptr;
  }
  bool covers_launch() const override { return false; }
};

/// Counts and times NCCL's calls. A collective goes round a ring that leaves each host once. The
/// ranks fill the hosts in their order.
class DryNccl final : public device::Nccl {
 public:
  bool orders_launches() const override { return true; }
  Result get_unique_id(Id& /*id*/) override { return Result::success; }
  Result get_async_error(Comm /*comm*/, Result& state) override { return state = Result::success; }
  Result finalize(Comm /*comm*/) override { return Result::success; }
  Result destroy(Comm comm) override { return abort(comm); }
  std::string describe(Result /*result*/) override { return {}; }
  Result group_start() override { return Result::success; }

  Result init_rank(Comm& comm, int /*ranks*/, const Id& /*id*/, int /*rank*/) override {
    const std::scoped_lock lock(dry_state().mutex);
    Ring& ring = rings_.emplace_back();
    for (const int member : dry_state().last_broadcast)
      ring.hosts.push_back(member / dry_state().options.cluster.gpus_per_host);
    ring.host_count = static_cast<double>(std::set(ring.hosts.begin(), ring.hosts.end()).size());
    ring.ranks_here = static_cast<double>(std::ranges::count(ring.hosts, 0));
    comm = &ring;
    return Result::success;
  }

  Result abort(Comm comm) override {
    rings_.remove_if([&](const Ring& ring) { return &ring == comm; });
    return Result::success;
  }

  Result send(const void* /*data*/, size_t bytes, int peer, Comm comm,
              c10::Stream stream) override {
    const bool is_remote = ring_of(comm).hosts[peer] != 0;
    const auto size = static_cast<double>(peer == 0 ? 0 : bytes);
    return add(stream, size, is_remote ? size : 0,
               is_remote ? kNetworkHopSeconds : kLinkHopSeconds);
  }
  Result receive(void* /*data*/, size_t /*bytes*/, int /*peer*/, Comm /*comm*/,
                 c10::Stream stream) override {
    return add(stream, 0, 0, 0);
  }
  Result all_gather(const void* /*input*/, void* /*output*/, size_t bytes, Comm comm,
                    c10::Stream stream) override {
    return add_ring(comm, stream, static_cast<double>(bytes), 1);
  }
  Result reduce_scatter(const void* /*input*/, void* /*output*/, size_t count, Type type, Comm comm,
                        c10::Stream stream) override {
    return add_ring(comm, stream, bytes_of(count, type), 1);
  }
  Result all_reduce(void* /*data*/, size_t count, Type type, Comm comm,
                    c10::Stream stream) override {
    return add_ring(comm, stream, bytes_of(count, type) / ring_of(comm).size(), 2);
  }
  Result broadcast(void* /*data*/, size_t bytes, int /*root*/, Comm comm,
                   c10::Stream stream) override {
    return add_ring(comm, stream, static_cast<double>(bytes) / (ring_of(comm).size() - 1), 1);
  }

  /// Launches start in their order, and those that use the same links wait for each other, whatever
  /// their streams.
  Result group_end() override {
    const Launch launch = std::exchange(launch_, {});
    if (!launch.stream) return Result::success;
    last_start_ = std::max(last_start_, dry::clock_of(*launch.stream));
    DryState& state = dry_state();
    const Cluster& cluster = state.options.cluster;
    const double by_host = launch.remote * static_cast<double>(cluster.gpus_per_host);
    double& busy_until = state.busy_until[by_host > 0 ? 1 : 0];
    busy_until = std::max(last_start_, busy_until) + kLaunchSeconds + launch.latency +
                 transfer_seconds(cluster, launch.sent - launch.remote, by_host);
    dry::advance(*launch.stream, busy_until);
    const std::scoped_lock lock(state.mutex);
    state.totals =
        state.totals.plus({.collectives = 1, .sent = launch.sent, .sent_by_host = by_host}, 1);
    return Result::success;
  }

 private:
  struct Ring {
    std::vector<int64_t> hosts;  // by rank
    double host_count;
    double ranks_here;

    double size() const { return static_cast<double>(hosts.size()); }
  };
  struct Launch {
    std::optional<c10::Stream> stream;
    double sent;
    double remote;  // of `sent`, on average over the host's GPUs
    double latency;
  };

  static const Ring& ring_of(Comm comm) { return *static_cast<Ring*>(comm); }

  static double bytes_of(size_t count, Type type) {
    using enum Type;
    return static_cast<double>(count) * (type == fp16 || type == bf16    ? 2
                                         : type == fp32 || type == int32 ? 4
                                                                         : 8);
  }

  /// In each lap, every rank passes on all chunks but one.
  Result add_ring(Comm comm, c10::Stream stream, double chunk, double laps) {
    const Ring& ring = ring_of(comm);
    const double sent = laps * chunk * (ring.size() - 1);
    const bool spans_hosts = ring.host_count > 1;
    return add(stream, sent, spans_hosts ? sent / ring.ranks_here : 0,
               laps * (ring.size() * kLinkHopSeconds +
                       (spans_hosts ? ring.host_count * kNetworkHopSeconds : 0)));
  }

  Result add(c10::Stream stream, double sent, double remote, double latency) {
    launch_ = {stream, launch_.sent + sent, launch_.remote + remote,
               std::max(launch_.latency, latency)};
    return Result::success;
  }

  // NCCL's callers take turns, so these and `busy_until` need no lock.
  std::list<Ring> rings_;
  Launch launch_{};
  double last_start_ = 0;
};

class DryAccelerator final : public device::Accelerator {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  std::string version() const override { return "dry run"; }
  int count() const override { return 1; }
  DeviceInfo device_info(c10::DeviceIndex /*index*/) const override {
    const Gpu& gpu = dry_state().options.cluster.gpu;
    return {std::string(gpu.name), {}, static_cast<int64_t>(gpu.bytes)};
  }
  int64_t peak_bytes(c10::DeviceIndex /*index*/) const override { return 0; }
  int64_t take_peak_bytes(c10::DeviceIndex /*index*/) const override { return 0; }
  int64_t allocator_retries(c10::DeviceIndex /*index*/) const override { return 0; }
  int compute_capability(c10::DeviceIndex /*index*/) const override {
    return dry_state().options.cluster.gpu.fp8_flops > 0 ? 90 : 80;
  }
  device::Nccl& nccl() const override { return nccl_; }

  void launch(const kernels::gpu::Task& /*task*/, int64_t /*blocks*/, const Footprint& footprint,
              c10::Stream /*stream*/) const override {
    dry::OperatorCost cost;
    for (const auto* tensors : {&footprint.read, &footprint.written}) {
      for (const at::Tensor& tensor : *tensors)
        cost.bytes += tensor.defined() ? static_cast<double>(tensor.nbytes()) : 0;
    }
    dry::charge(cost);
  }

 private:
  mutable DryNccl nccl_;
};

}  // namespace

double transfer_seconds(const Cluster& cluster, double within_host, double by_host) {
  return std::max(within_host / cluster.gpu.link_bandwidth, by_host / cluster.network_bandwidth) /
         kBandwidthEfficiency;
}

DryTotals DryTotals::plus(const DryTotals& other, double factor) const {
  DryTotals sum = *this;
  for (const auto field :
       {&DryTotals::seconds, &DryTotals::compute_seconds, &DryTotals::collectives, &DryTotals::sent,
        &DryTotals::sent_by_host, &DryTotals::control_messages})
    sum.*field += factor * other.*field;
  return sum;
}

DryRun::DryRun(const Options& options) : device_(dry::install(operator_seconds)) {
  static const auto* const accelerator = new DryAccelerator;  // groups may outlive static objects
  device::install_accelerator(*accelerator);
  dry_state().options = options;
  EchoRendezvous rendezvous;
  world_ = Group::connect(rendezvous);
}

DryTotals DryRun::totals() const {
  comm::WorkImpl::await_all_turns();
  const double now = dry::clock_of(c10::Stream(c10::Stream::DEFAULT, device_));
  const std::scoped_lock lock(dry_state().mutex);
  DryTotals totals = dry_state().totals;
  totals.seconds = now;
  return totals;
}

}  // namespace deepshard::engine
