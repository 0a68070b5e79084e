#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/comm/group.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/comm/transport/pairing.h>
#include <deepshard/comm/transport/selector.h>
#include <deepshard/comm/transport/shared_memory.h>
#include <deepshard/comm/work.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/common/trace.h>
#include <deepshard/device/worker.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/versions.h>

#include <mutex>
#include <numeric>

namespace deepshard {
namespace {

using at::Tensor;
using comm::Transport;

Tensor flat(const Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.is_contiguous()) {
    fail("collectives need dense, contiguous tensors; pass .contiguous()");
  }
  if (tensor.requires_grad() && at::GradMode::is_enabled()) {
    fail(
        "a collective got a tensor that needs a gradient, and none would flow back through it; use "
        "parallel::gather or parallel::sum, which are differentiable, or pass .detach()");
  }
  return tensor.detach().view(-1);
}

Tensor flat_result(const Tensor& tensor) {
  Tensor data = flat(tensor);
  torch_ext::declare_write(data);
  if (!data.is_inference()) torch_ext::mark_written(data);
  return data;
}

struct Operation {
  std::string_view kind;
  int64_t bytes;
  std::string text;
};

Operation on_values(std::string_view kind, std::string_view name, int64_t count,
                    at::ScalarType type) {
  return {kind, count * static_cast<int64_t>(c10::elementSize(type)),
          fmt::format("{} of {} {}", name, count, c10::toString(type))};
}

/// Describes a call on several tensors, whose sizes and types must all agree between the ranks.
Operation on_parts(std::string_view kind, std::string_view name,
                   const std::vector<std::pair<int64_t, at::ScalarType>>& parts) {
  if (parts.empty()) fail("{} needs a tensor", kind);
  Operation all = on_values(kind, name, parts[0].first, parts[0].second);
  for (const auto& [count, type] : std::span(parts).subspan(1)) {
    all.bytes += count * static_cast<int64_t>(c10::elementSize(type));
    all.text += fmt::format(", {} {}", count, c10::toString(type));
  }
  return all;
}

int64_t host_id() { return static_cast<int64_t>(std::hash<std::string>()(comm::host_name())); }

std::shared_ptr<comm::ControlChannel> control_channel_for(comm::Bootstrap& root,
                                                          bool covers_launch) {
  const auto make = [&] {
    return std::make_shared<comm::ControlChannel>(root.split(0, root.timeout()));
  };
  if (!covers_launch) return make();
  static const auto* const shared =
      new std::shared_ptr(make());  // groups may outlive static objects
  return *shared;
}

struct AssumedSamples {
  std::mutex mutex;
  std::vector<std::weak_ptr<const comm::Samples>> all;
};

AssumedSamples& assumed_samples() {
  static auto* const assumed = new AssumedSamples;  // meshes may outlive static objects
  return *assumed;
}

}  // namespace

bool Work::done() const { return !work_impl_ || work_impl_->is_done(); }

void Work::wait() const {
  if (work_impl_) work_impl_->wait();
}

class Group::State {
 public:
  State() = default;
  State(std::unique_ptr<comm::Bootstrap> root, std::vector<int64_t> hosts,
        const GroupOptions& options, std::shared_ptr<comm::CollectiveMonitor> monitor)
      : monitor_(std::move(monitor)),
        transports_(std::move(root), std::move(hosts), options, *monitor_) {}

  const comm::TransportSelector& transports() const { return transports_; }
  comm::CollectiveMonitor* monitor() const { return monitor_.get(); }

  /// Collective. Returns the group of these ranks, whose hosts are given.
  Group subgroup(const std::vector<int>& ranks, std::vector<int64_t> hosts,
                 const GroupOptions& options) {
    std::vector<int> members;
    members.reserve(ranks.size());
    for (const int rank : ranks) members.push_back(monitor_->members()[rank]);
    const comm::Seconds timeout(options.timeout_seconds);
    auto monitor = std::make_shared<comm::CollectiveMonitor>(
        monitor_->control(), mix(monitor_->id(), ++splits_), std::move(members), timeout);
    if (!options.independent) monitor->set_call_log(monitor_->call_log());
    auto root = transports_.root()->subgroup(ranks, timeout);
    if (root->size() == 1) return {};
    auto child =
        std::make_shared<State>(std::move(root), std::move(hosts), options, std::move(monitor));
    child->samples = samples;
    if (!options.independent) {
      const std::scoped_lock lock(children_mutex_);
      std::erase_if(children_, [](const auto& weak) { return weak.expired(); });
      children_.push_back(child);
    }
    return Group(std::move(child));
  }

  void abort(const std::string& reason) {
    if (monitor_) monitor_->abort(reason);
    transports_.abort();
    const std::scoped_lock lock(children_mutex_);
    for (const auto& weak : children_) {
      if (const auto child = weak.lock()) child->abort(reason);
    }
  }

  std::optional<comm::Samples> samples;

  Work start(Operation operation, const CollectiveOptions& call, at::Device where,
             std::function<void(Transport&)> work) {
    const torch_ext::NoDispatchGuard no_dispatch;
    if (!monitor_) {
      const at::NoGradGuard no_grad;
      call.after.wait();
      if (call.prepare) call.prepare();
      work(transports_.host());
      return {};
    }
    if (!where.is_cpu()) operation.text += " on " + c10::DeviceTypeName(where.type(), true);
    if (!call.label.empty()) operation.text = fmt::format("{} ({})", call.label, operation.text);
    const size_t stream = call.second_stream && !where.is_cpu() ? 1 : 0;
    const bool compares =
        where.is_cpu() || !logs_instead_of_comparing(operation, call.label, stream);
    // Otherwise NCCL could pair this call with a logged one that another rank has skipped.
    if (compares && !where.is_cpu() && monitor_->call_log()) {
      if (const size_t logged = monitor_->call_log()->logged_calls(monitor_->id()); logged > 0)
        operation.text += fmt::format(" after call {} of the step", logged);
    }
    if (!where.is_cpu() && !streams_[stream]) streams_[stream] = device::collective_stream(where);
    const auto work_impl = std::make_shared<comm::WorkImpl>(
        monitor_, where, where.is_cpu() ? std::nullopt : streams_[stream],
        [this, pending = Call{operation, where, stream, compares, call.after.work_impl_,
                              call.prepare, std::move(work)}] { run(pending); });
    // The application's MPI calls must not overlap with those of the group's thread.
    const bool uses_mpi = transports_.channel() == transports_.root() ||
                          operation.kind == "send_receive" || operation.kind == "all_to_all";
    const bool background = call.background && (!uses_mpi || transports_.root()->supports_async());
    if (!background) work_impl->await_turn();
    if (compares) monitor_->issue();
    if (background) {
      worker_.post([work_impl] { work_impl->run(true); });
      return Work(work_impl);
    }
    {
      const comm::CollectiveMonitor::Blocked blocked(monitor_.get());
      worker_.wait_until_idle();
      work_impl->run(false);
    }
    work_impl->wait();
    return Work(work_impl);
  }

 private:
  struct Call {
    Operation operation;
    at::Device where;
    size_t stream;
    bool compares;
    std::shared_ptr<comm::WorkImpl> after;
    std::function<void()> prepare;
    std::function<void(Transport&)> work;
  };

  /// Adds an accelerator's call to the call log, if that is open and the call needs nothing else of
  /// the host. Returns whether it did.
  bool logs_instead_of_comparing(const Operation& operation, const std::string& label,
                                 size_t stream) {
    comm::CallLog* const log = monitor_->call_log().get();
    if (log == nullptr || !log->is_open() || !streams_[stream] || operation.kind == "send_receive")
      return false;
    // The stream's first call creates its communicator, and may still be running.
    if (!transports_.has_chosen(stream)) {
      const comm::CollectiveMonitor::Blocked blocked(monitor_.get());
      worker_.wait_until_idle();
    }
    return transports_.uses_nccl(stream) &&
           monitor_->log(operation.text, label + std::string(operation.kind));
  }

  void run(const Call& call) {
    const at::NoGradGuard no_grad;
    const Operation& operation = call.operation;
    try {
      monitor_->begin(operation.text);
      transports_.check();
      if (call.after) call.after->precede();
      if (call.prepare) call.prepare();
      const TraceSpan span(TraceEvent::Kind::communication, operation.kind, operation.bytes,
                           operation.text);
      if (call.compares) {
        if (const auto all = comm::compare(transports_.control(), operation.text); !all.empty())
          monitor_->fail_on_mismatch(all);
      }
      monitor_->agree();
      call.work(transports_.for_device(call.where, call.stream));
      if (call.compares) monitor_->end();
    } catch (const comm::GroupError&) {
      transports_.abort();
      throw;
    } catch (const comm::BrokenConnection& error) {
      transports_.abort();
      monitor_->await_failure_report();
      monitor_->fail_with(comm::message_of(error));
    } catch (const std::exception& error) {
      transports_.abort();
      monitor_->fail_with(comm::message_of(error));
    }
  }

  std::shared_ptr<comm::CollectiveMonitor> monitor_;
  comm::TransportSelector transports_;
  std::array<device::Stream, comm::kStreamsPerGroup> streams_;  // each from its first call on
  uint64_t splits_ = 0;
  std::mutex children_mutex_;
  std::vector<std::weak_ptr<State>> children_;
  device::Worker worker_;  // last, so that it stops first
};

Group::Group() : state_(std::make_shared<State>()) {}

Group Group::world(std::optional<int> communicator) {
  comm::MpiRendezvous mpi(communicator);
  return connect(mpi);
}

Group Group::connect(comm::Rendezvous& rendezvous) {
  const comm::Seconds timeout(GroupOptions{}.timeout_seconds);
  auto root = rendezvous.connect(timeout);
  if (!root) return {};
  const auto control = control_channel_for(*root, rendezvous.covers_launch());
  std::vector<int> members(root->size());
  std::iota(members.begin(), members.end(), 0);
  // Each rank counts as a separate host, so that a world group costs no shared memory.
  std::vector<int64_t> hosts(members.begin(), members.end());
  auto monitor = std::make_shared<comm::CollectiveMonitor>(control, control->next_id(),
                                                           std::move(members), timeout);
  return Group(std::make_shared<State>(std::move(root), std::move(hosts), GroupOptions{},
                                       std::move(monitor)));
}

Group Group::split(int color, const GroupOptions& options) const {
  if (color < 0) fail("Group::split: the color is {}, but must be 0 or more", color);
  if (size() == 1) return {};
  // The gather also synchronizes the ranks, because MPI_Comm_split would wait without a deadline.
  const auto all =
      comm::gather_numbers(*this, std::array<int64_t, 2>{color, host_id()}, "a split of the group");
  std::vector<int> ranks;
  std::vector<int64_t> hosts;
  for (size_t i = 0; 2 * i < all.size(); ++i) {
    if (all[2 * i] != color) continue;
    ranks.push_back(static_cast<int>(i));
    hosts.push_back(all[2 * i + 1]);
  }
  return state_->subgroup(ranks, std::move(hosts), options);
}

Group Group::split_strided(int stride, int length, const GroupOptions& options) const {
  const auto all = comm::gather_numbers(*this, std::array{host_id()}, "a split of the group");
  std::vector<int> ranks;
  std::vector<int64_t> hosts;
  for (int i = 0; i < length; ++i) {
    ranks.push_back(rank() + (i - rank() / stride % length) * stride);
    hosts.push_back(all[ranks.back()]);
  }
  return state_->subgroup(ranks, std::move(hosts), options);
}

comm::CollectiveMonitor* comm::monitor_of(const Group& group) { return group.state_->monitor(); }

void Group::set_samples(comm::Samples samples) const { state_->samples = samples; }

std::shared_ptr<const void> Group::assume_samples(comm::Samples samples) {
  auto token = std::make_shared<const comm::Samples>(samples);
  const std::scoped_lock lock(assumed_samples().mutex);
  std::erase_if(assumed_samples().all, [](const auto& weak) { return weak.expired(); });
  assumed_samples().all.push_back(token);
  return token;
}

comm::Samples comm::samples_of(const Group& group) {
  std::optional<Samples> samples = group.state_->samples;
  if (samples) return *samples;
  const std::scoped_lock lock(assumed_samples().mutex);
  for (const auto& weak : assumed_samples().all) {
    if (const auto assumed = weak.lock())
      samples = samples.value_or(*assumed) == *assumed ? *assumed : Samples::mixed;
  }
  return samples.value_or(Samples::same);
}

void Group::abort(const std::string& reason) const { state_->abort(reason); }

void Group::check() const { state_->transports().check(); }

bool Group::supports_async() const {
  return size() == 1 || state_->transports().root()->supports_async();
}

int Group::rank() const { return state_->transports().host().rank(); }

int Group::size() const { return state_->transports().host().size(); }

std::string_view Group::transport(at::Device where) const {
  return state_->transports().name(where);
}

Work Group::reduce_scatter(const Tensor& out, const Tensor& in, const ReduceOptions& options,
                           const CollectiveOptions& call) const {
  return reduce_scatter_coalesced({{out, in, options}}, call);
}

Work Group::reduce_scatter_coalesced(const std::vector<ReduceScatter>& parts,
                                     const CollectiveOptions& call) const {
  std::vector<Transport::Reduction> reductions;
  std::vector<std::pair<int64_t, at::ScalarType>> sizes;
  for (const auto& [out, in, options] : parts) {
    if (flat(out).numel() * size() != flat(in).numel()) {
      fail("reduce_scatter: {} elements are not {} chunks of {}", in.numel(), size(), out.numel());
    }
    if (in.device() != out.device() || in.device() != parts[0].in.device())
      fail("reduce_scatter: the tensors are on different devices");
    const Tensor& squares = options.squares;
    if (squares.defined() && (squares.numel() != 1 || squares.scalar_type() != at::kDouble ||
                              squares.device() != out.device()))
      fail("reduce_scatter: `squares` must be one double on the result's device");
    const at::ScalarType comm_dtype = options.comm_dtype.value_or(in.scalar_type());
    reductions.push_back({flat_result(out), flat(in), {options.accumulate, comm_dtype, squares}});
    sizes.emplace_back(in.numel(), comm_dtype);
  }
  const Operation operation = on_parts("reduce_scatter", "a reduce-scatter", sizes);
  return state_->start(operation, call, parts[0].out.device(), [reductions](Transport& transport) {
    for (const Transport::Reduction& each : reductions) {
      if (each.options.sum_of_squares.defined()) each.options.sum_of_squares.zero_();
    }
    transport.reduce_scatter_coalesced(reductions);
  });
}

Work Group::all_gather(const Tensor& full, const CollectiveOptions& call) const {
  return all_gather_coalesced({full}, call);
}

Work Group::all_gather_coalesced(const std::vector<Tensor>& parts,
                                 const CollectiveOptions& call) const {
  std::vector<Tensor> data;
  std::vector<std::pair<int64_t, at::ScalarType>> sizes;
  for (const Tensor& full : parts) {
    if (flat(full).numel() % size() != 0) {
      fail("all_gather: {} elements are not {} equal chunks", full.numel(), size());
    }
    if (full.device() != parts[0].device())
      fail("all_gather: the tensors are on different devices");
    data.push_back(flat_result(full));
    sizes.emplace_back(full.numel(), full.scalar_type());
  }
  const Operation operation = on_parts("all_gather", "an all-gather", sizes);
  return state_->start(operation, call, parts[0].device(),
                       [data](Transport& transport) { transport.all_gather_coalesced(data); });
}

Work Group::all_reduce(const Tensor& values, const CollectiveOptions& call) const {
  const Tensor data = flat_result(values);
  return state_->start(on_values("all_reduce", "an all-reduce", data.numel(), data.scalar_type()),
                       call, data.device(),
                       [data](Transport& transport) { transport.all_reduce(data); });
}

Work Group::broadcast(const Tensor& values, int root, const CollectiveOptions& call) const {
  if (root < 0 || root >= size()) fail("broadcast: there is no rank {} among {}", root, size());
  // A leaf, such as a parameter, is not the result of a computation, so there is no graph to cut.
  const Tensor data = flat_result(values.defined() && values.is_leaf() ? values.detach() : values);
  return state_->start(on_values("broadcast", fmt::format("rank {}'s broadcast", root),
                                 data.numel(), data.scalar_type()),
                       call, data.device(),
                       [data, root](Transport& transport) { transport.broadcast(data, root); });
}

Work Group::all_to_all(const Tensor& out, const Tensor& in, std::span<const int64_t> sizes,
                       const CollectiveOptions& call) const {
  const Tensor outgoing = flat(in);
  const Tensor incoming = flat_result(out);
  if (out.device() != in.device() || out.dtype() != in.dtype())
    fail("all_to_all: the tensors differ in their device or type");
  if (std::ssize(sizes) != int64_t{size()} * size() || std::ranges::min(sizes) < 0)
    fail("all_to_all needs a size of 0 or more for each of the {} x {} pairs", size(), size());
  const std::span sent = sizes.subspan(static_cast<size_t>(rank()) * size(), size());
  std::vector<int64_t> received;
  for (size_t at = rank(); at < sizes.size(); at += size()) received.push_back(sizes[at]);
  if (c10::sum_integers(sent) != in.numel() || c10::sum_integers(received) != out.numel())
    fail("all_to_all: the sizes call for {} elements in and {} out, not {} and {}",
         c10::sum_integers(sent), c10::sum_integers(received), in.numel(), out.numel());
  uint64_t digest = 0;
  for (const int64_t elements : sizes) digest = mix(digest, elements);
  const Operation operation{
      "all_to_all", static_cast<int64_t>(in.nbytes()),
      fmt::format("an all-to-all of {} {}, divided as {:x}", c10::sum_integers(sizes),
                  c10::toString(in.scalar_type()), digest)};
  const torch_ext::NoDispatchGuard no_dispatch;
  return state_->start(operation, call, in.device(),
                       [sends = outgoing.split_with_sizes({sent.data(), sent.size()}),
                        receives = incoming.split_with_sizes(received)](Transport& transport) {
                         transport.all_to_all(sends, receives);
                       });
}

Work Group::send_receive(const Tensor& sent, int to, const Tensor& received, int from,
                         const CollectiveOptions& call) const {
  const Tensor outgoing = sent.defined() ? flat(sent) : sent;
  const Tensor incoming = received.defined() ? flat_result(received) : received;
  if (sent.defined() && received.defined() && sent.device() != received.device())
    fail("send_receive: the tensors are on different devices");
  if (!sent.defined() && !received.defined())
    fail(
        "send_receive needs a tensor, to know the device; a rank with nothing to do passes an "
        "empty one");
  return state_->start(
      {"send_receive", sent.defined() ? static_cast<int64_t>(sent.nbytes()) : 0,
       "a send and receive"},
      call, (sent.defined() ? sent : received).device(),
      [outgoing, to, incoming, from, &host = state_->transports().host()](Transport& transport) {
        comm::require_pairs(host, outgoing, to, incoming, from);
        transport.send_receive(outgoing, to, incoming, from);
      });
}

Tensor Group::shared_bytes(int64_t size) const {
  if (transport() != "shared_memory") return {};
  std::shared_ptr<std::byte> memory;
  state_->start(
      {"barrier", 0, fmt::format("sharing {} bytes", size)}, {}, at::kCPU,
      [&](Transport&) { memory = comm::share_memory(*state_->transports().channel(), size); });
  return memory ? at::from_blob(memory.get(), {size}, [memory](void*) {}, at::kByte) : Tensor();
}

void Group::barrier(const std::string& label) const {
  state_->start({"barrier", 0, "a barrier"}, {label}, at::kCPU, [](Transport&) {});
}

}  // namespace deepshard
