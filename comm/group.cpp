#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <deepshard/comm/group.h>
#include <deepshard/comm/shared_link.h>
#include <deepshard/comm/transport.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/operator_watch.h>
#include <deepshard/device/streams.h>
#include <deepshard/device/worker.h>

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

std::string describe(std::string_view kind, const Tensor& values) {
  return fmt::format("{} of {} {}", kind, values.numel(), c10::toString(values.scalar_type()));
}

}  // namespace

class Group::State {
 public:
  State(std::unique_ptr<comm::RootLink> root, std::unique_ptr<comm::Link> shared)
      : root_(std::move(root)),
        shared_(std::move(shared)),
        link_(shared_ ? shared_.get() : root_.get()),
        transport_(link_ ? comm::transport_over(*link_) : comm::single_process_transport()) {}

  comm::RootLink* root() const { return root_.get(); }
  comm::Link* link() const { return link_; }

  Work start(std::string operation, const Call& call, at::Device where,
             std::function<double(Transport&)> work) {
    const device::Unwatched unwatched;
    if (!call.label.empty()) operation = fmt::format("{} ({})", call.label, operation);
    auto promise = std::make_shared<std::promise<double>>();
    Work started(promise->get_future().share());
    if (!call.background || link_ == nullptr || !link_->allows_threads()) {
      worker_.wait_until_idle();
      if (call.prepare) call.prepare();
      promise->set_value(run(operation, work));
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
        if (prepare) prepare();
        const double result = run(operation, work);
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
  double run(const std::string& operation, const std::function<double(Transport&)>& work) {
    if (failure_.empty()) {
      try {
        const at::NoGradGuard no_grad;
        transport_->agree(operation);
        return work(*transport_);
      } catch (const std::exception& fault) {
        failure_ = fmt::format("rank {} failed at {}: {}", link_ ? link_->rank() : 0, operation,
                               fault.what());
      }
    }
    throw Error(failure_);
  }

  std::unique_ptr<comm::RootLink> root_;
  std::unique_ptr<comm::Link> shared_;
  comm::Link* link_;
  std::unique_ptr<Transport> transport_;
  std::string failure_;
  device::Stream stream_;  // the worker's
  device::Worker worker_;  // last, so that it stops first
};

Group::Group() : state_(std::make_shared<State>(nullptr, nullptr)) {}

Group Group::world(std::optional<int> communicator) {
  const comm::Seconds timeout(GroupOptions{}.timeout_seconds);
  return Group(std::make_shared<State>(comm::connect(communicator, timeout), nullptr));
}

Group Group::split(int color, const GroupOptions& options) const {
  if (color < 0) fail("Group::split: the color is {}, but must be 0 or more", color);
  if (options.transport == TransportType::nccl) fail("the nccl transport is not implemented");
  if (size() == 1) return {};
  barrier("a split of the group");  // MPI's own wait would have no deadline
  auto root = state_->root()->split(color, comm::Seconds(options.timeout_seconds));
  if (root->size() == 1) return {};
  auto shared = options.transport == TransportType::mpi ? nullptr : comm::connect_shared(*root);
  return Group(std::make_shared<State>(std::move(root), std::move(shared)));
}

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
  return state_->start(fmt::format("a reduce-scatter of {} {}", in.numel(), c10::toString(wire)),
                       call, out.device(),
                       [to = flat_result(out), from = flat(in), how, wire](Transport& transport) {
                         return transport.reduce_scatter(to, from, how.accumulate, wire);
                       });
}

Work Group::all_gather(const Tensor& whole, const Call& call) const {
  if (flat(whole).numel() % size() != 0) {
    fail("all_gather: {} elements are not {} equal chunks", whole.numel(), size());
  }
  return state_->start(describe("an all-gather", whole), call, whole.device(),
                       [data = flat_result(whole)](Transport& transport) {
                         transport.all_gather(data);
                         return 0.0;
                       });
}

Work Group::all_reduce(const Tensor& values, const Call& call) const {
  const Tensor data = flat_result(values);
  return state_->start(describe("an all-reduce", data), call, data.device(),
                       [data](Transport& transport) {
                         transport.all_reduce(data);
                         return 0.0;
                       });
}

Work Group::broadcast(const Tensor& values, int root, const Call& call) const {
  if (root < 0 || root >= size()) fail("broadcast: there is no rank {} among {}", root, size());
  const Tensor data = flat_result(values);
  return state_->start(describe(fmt::format("rank {}'s broadcast", root), data), call,
                       data.device(), [data, root](Transport& transport) {
                         transport.broadcast(data, root);
                         return 0.0;
                       });
}

Tensor Group::shared_bytes(int64_t size) const {
  if (transport() != "shared_memory") return {};
  std::shared_ptr<std::byte> memory;
  state_->start(fmt::format("sharing {} bytes", size), {}, at::kCPU, [&](Transport&) {
    memory = comm::share_memory(*state_->link(), size);
    return 0.0;
  });
  return memory ? at::from_blob(memory.get(), {size}, [memory](void*) {}, at::kByte) : Tensor();
}

void Group::barrier(const std::string& label) const {
  state_->start("a barrier", {label}, at::kCPU, [](Transport&) { return 0.0; });
}

}  // namespace deepshard
