#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/comm/group.h>
#include <deepshard/comm/shared_link.h>
#include <deepshard/comm/transport.h>
#include <deepshard/comm/watch.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/operator_watch.h>
#include <deepshard/device/streams.h>
#include <deepshard/device/trace.h>
#include <deepshard/device/worker.h>

#include <numeric>

namespace deepshard {
namespace {

using at::Tensor;
using comm::Transport;

Tensor flat(const Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.is_contiguous()) {
    fail("collectives need dense, contiguous tensors; pass .contiguous()");
  }
  return tensor.detach().view(-1);
}

Tensor flat_result(const Tensor& tensor) {
  Tensor data = flat(tensor);
  device::declare_write(data);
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

/// All of a launch's groups share one, so that a deadlock between two engines is found too.
std::shared_ptr<comm::Board> board_for(comm::RootLink& root, bool whole_launch) {
  const auto make = [&] { return std::make_shared<comm::Board>(root.split(0, root.timeout())); };
  if (!whole_launch) return make();
  static const auto* const shared =
      new std::shared_ptr(make());  // groups may outlive static objects
  return *shared;
}

}  // namespace

double Work::wait() const {
  const comm::Watch::Blocked blocked(done() ? nullptr : watch_.get());
  return result_.get();
}

class Group::State {
 public:
  State() : transport_(comm::single_process_transport()) {}
  State(std::unique_ptr<comm::RootLink> root, std::unique_ptr<comm::Link> shared,
        std::shared_ptr<comm::Watch> watch)
      : watch_(std::move(watch)),
        root_(std::move(root)),
        shared_(std::move(shared)),
        link_(shared_ ? shared_.get() : root_.get()),
        transport_(comm::transport_over(*link_)) {
    link_->on_delay([this](const comm::Delay& delay) { watch_->judge(delay); });
  }

  comm::RootLink* root() const { return root_.get(); }
  comm::Link* link() const { return link_; }
  comm::Watch* watch() const { return watch_.get(); }
  uint64_t next_id() { return device::mix(watch_->id(), ++splits_); }

  Work start(Operation operation, const Call& call, at::Device where,
             std::function<double(Transport&)> work) {
    const device::Unwatched unwatched;
    if (!call.label.empty()) operation.text = fmt::format("{} ({})", call.label, operation.text);
    auto promise = std::make_shared<std::promise<double>>();
    Work started(promise->get_future().share(), watch_);
    if (watch_) watch_->issue();
    if (!call.background || link_ == nullptr || !link_->allows_threads()) {
      const comm::Watch::Blocked blocked(watch_.get());
      worker_.wait_until_idle();
      promise->set_value(run(operation, call.prepare, work));
      return started;
    }
    if (!where.is_cpu() && (!stream_ || stream_->device() != where))
      stream_ = device::new_stream(where);
    worker_.post([this, promise, operation, prepare = call.prepare, work = std::move(work),
                  stream = where.is_cpu() ? std::nullopt : stream_,
                  issued = device::Mark(device::current_stream(where))]() mutable {
      try {
        const c10::OptionalStreamGuard own_stream(stream);
        issued.await();
        const double result = run(operation, prepare, work);
        device::synchronize(stream);
        // The tensors are released before anyone hears that the work is done.
        prepare = nullptr;
        work = nullptr;
        promise->set_value(result);
      } catch (...) {
        promise->set_exception(std::current_exception());
      }
    });
    return started;
  }

 private:
  double run(const Operation& operation, const std::function<void()>& prepare,
             const std::function<double(Transport&)>& work) {
    const at::NoGradGuard no_grad;
    if (!watch_) {
      if (prepare) prepare();
      return work(*transport_);
    }
    watch_->begin(operation.text);
    try {
      if (prepare) prepare();
      const device::TraceSpan span(device::TraceEvent::Kind::communication, operation.kind,
                                   operation.bytes, operation.text);
      if (const auto all = transport_->compare(operation.text); !all.empty())
        watch_->refuse_mismatch(all);
      const double result = work(*transport_);
      watch_->end();
      return result;
    } catch (const comm::GroupError&) {
      throw;
    } catch (const std::exception& fault) {
      watch_->fail_with(comm::message_of(fault));
    }
  }

  std::shared_ptr<comm::Watch> watch_;
  std::unique_ptr<comm::RootLink> root_;
  std::unique_ptr<comm::Link> shared_;
  comm::Link* link_ = nullptr;
  std::unique_ptr<Transport> transport_;
  uint64_t splits_ = 0;
  device::Stream stream_;  // the worker's
  device::Worker worker_;  // last, so that it stops first
};

Group::Group() : state_(std::make_shared<State>()) {}

Group Group::world(std::optional<int> communicator) {
  const comm::Seconds timeout(GroupOptions{}.timeout_seconds);
  auto root = comm::connect(communicator, timeout);
  if (!root) return {};
  const auto board = board_for(*root, !communicator);
  std::vector<int> members(root->size());
  std::iota(members.begin(), members.end(), 0);
  auto watch = std::make_shared<comm::Watch>(board, board->next_id(), std::move(members), timeout);
  return Group(std::make_shared<State>(std::move(root), nullptr, std::move(watch)));
}

Group Group::split(int color, const GroupOptions& options) const {
  if (color < 0) fail("Group::split: the color is {}, but must be 0 or more", color);
  if (options.transport == TransportType::nccl) fail("the nccl transport is not implemented");
  if (size() == 1) return {};
  // This also brings the ranks together: MPI's own wait would have no deadline.
  const auto colors =
      comm::gather_numbers(*this, std::array<int64_t, 1>{color}, "a split of the group");
  std::vector<int> members;
  for (size_t i = 0; i < colors.size(); ++i) {
    if (colors[i] == color) members.push_back(state_->watch()->members()[i]);
  }
  const uint64_t id = state_->next_id();
  const comm::Seconds timeout(options.timeout_seconds);
  auto watch =
      std::make_shared<comm::Watch>(state_->watch()->board(), id, std::move(members), timeout);
  auto root = state_->root()->split(color, timeout);
  if (root->size() == 1) return {};
  auto shared = options.transport == TransportType::mpi ? nullptr : comm::connect_shared(*root);
  return Group(std::make_shared<State>(std::move(root), std::move(shared), std::move(watch)));
}

void Group::abandon(const std::string& reason) const {
  if (state_->watch()) state_->watch()->abandon(reason);
}

bool Group::is_free_threaded() const { return size() == 1 || state_->root()->is_free_threaded(); }

int Group::rank() const { return state_->link() ? state_->link()->rank() : 0; }

int Group::size() const { return state_->link() ? state_->link()->size() : 1; }

std::string_view Group::transport() const {
  return state_->link() ? state_->link()->name() : "single_process";
}

Work Group::reduce_scatter(const Tensor& out, const Tensor& in, const Reduction& how,
                           const Call& call) const {
  if (flat(out).numel() * size() != flat(in).numel()) {
    fail("reduce_scatter: {} elements are not {} chunks of {}", in.numel(), size(), out.numel());
  }
  const at::ScalarType wire = how.wire.value_or(in.scalar_type());
  return state_->start(on_values("reduce_scatter", "a reduce-scatter", in.numel(), wire), call,
                       out.device(),
                       [to = flat_result(out), from = flat(in), how, wire](Transport& transport) {
                         return transport.reduce_scatter(to, from, how.accumulate, wire);
                       });
}

Work Group::all_gather(const Tensor& whole, const Call& call) const {
  if (flat(whole).numel() % size() != 0) {
    fail("all_gather: {} elements are not {} equal chunks", whole.numel(), size());
  }
  return state_->start(on_values("all_gather", "an all-gather", whole.numel(), whole.scalar_type()),
                       call, whole.device(), [data = flat_result(whole)](Transport& transport) {
                         transport.all_gather(data);
                         return 0.0;
                       });
}

Work Group::all_reduce(const Tensor& values, const Call& call) const {
  const Tensor data = flat_result(values);
  return state_->start(on_values("all_reduce", "an all-reduce", data.numel(), data.scalar_type()),
                       call, data.device(), [data](Transport& transport) {
                         transport.all_reduce(data);
                         return 0.0;
                       });
}

Work Group::broadcast(const Tensor& values, int root, const Call& call) const {
  if (root < 0 || root >= size()) fail("broadcast: there is no rank {} among {}", root, size());
  const Tensor data = flat_result(values);
  return state_->start(on_values("broadcast", fmt::format("rank {}'s broadcast", root),
                                 data.numel(), data.scalar_type()),
                       call, data.device(), [data, root](Transport& transport) {
                         transport.broadcast(data, root);
                         return 0.0;
                       });
}

Tensor Group::shared_bytes(int64_t size) const {
  if (transport() != "shared_memory") return {};
  std::shared_ptr<std::byte> memory;
  state_->start({"barrier", 0, fmt::format("sharing {} bytes", size)}, {}, at::kCPU,
                [&](Transport&) {
                  memory = comm::share_memory(*state_->link(), size);
                  return 0.0;
                });
  return memory ? at::from_blob(memory.get(), {size}, [memory](void*) {}, at::kByte) : Tensor();
}

void Group::barrier(const std::string& label) const {
  state_->start({"barrier", 0, "a barrier"}, {label}, at::kCPU, [](Transport&) { return 0.0; });
}

}  // namespace deepshard
