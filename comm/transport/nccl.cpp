// NCCL only moves bytes. Its own reductions round 16-bit sums at every hop, in an order that
// depends on the topology; so each rank receives the others' shares of its chunk, and adds them
// itself. That is the same traffic as a ring's.
#include <ATen/ops/empty.h>
#include <deepshard/comm/transport/nccl.h>
#include <deepshard/kernels/reduce.h>

namespace deepshard::comm {
namespace {

using at::Tensor;

class NcclTransport final : public Transport {
  using Comm = device::Nccl::Comm;
  using Result = device::Nccl::Result;

 public:
  NcclTransport(device::Nccl& nccl, Transport& host, Communicator::Options options)
      : Transport(host.rank(), host.size()),
        nccl_(nccl),
        communicator_(std::make_unique<Communicator>(nccl, host, std::move(options))) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    const Tensor rows = in.view({size(), out.numel()});
    const int64_t step =
        kMostBytes / size() / static_cast<int64_t>(c10::elementSize(options.comm_dtype));
    for (int64_t at = 0; at < out.numel(); at += step) {
      const Tensor shares = rows.slice(1, at, at + step).to(options.comm_dtype);
      const Tensor received = at::empty(shares.sizes(), shares.options());
      batch_send_recv(shares.unbind(), received.unbind());
      kernels::sum_rows(out.slice(0, at, at + step), received, options.accumulate,
                        options.sum_of_squares);
    }
  }

  void all_gather(const Tensor& full) override {
    gather(full.view({size(), full.numel() / size()})[rank()], full);
  }

  void all_reduce(const Tensor& values) override {
    const auto bytes = static_cast<int64_t>(values.nbytes()) * size();
    // One round beats two while that costs no more traffic, or hardly any time.
    if (bytes > (size() == 2 ? kMostBytes : 1 << 20)) return Transport::all_reduce(values);
    const Tensor all = at::empty({size(), values.numel()}, values.options());
    gather(values, all);
    kernels::sum_rows(values, all, false, {});
  }

  void broadcast(const Tensor& values, int root) override {
    if (values.numel() == 0) return;
    void* const data = values.data_ptr();
    communicator_->launch([&](Comm comm, c10::Stream stream) {
      return nccl_.broadcast(data, values.nbytes(), root, comm, stream);
    });
  }

  void send_receive(const Tensor& sent, int to, const Tensor& received, int from) override {
    std::vector<Tensor> sends(size());
    std::vector<Tensor> receives(size());
    if (sent.defined() && sent.numel() > 0) sends[to] = sent;
    if (received.defined() && received.numel() > 0) receives[from] = received;
    batch_send_recv(sends, receives);
  }

  void check() const override { communicator_->check(); }
  void abort() override { communicator_->abort(); }

 private:
  static constexpr int64_t kMostBytes = int64_t{64} << 20;  // the largest temporary

  void gather(const Tensor& shard, const Tensor& all) {
    if (shard.numel() == 0) return;
    const void* const from = shard.const_data_ptr();
    void* const to = all.data_ptr();
    communicator_->launch([&](Comm comm, c10::Stream stream) {
      return nccl_.all_gather(from, to, shard.nbytes(), comm, stream);
    });
  }

  /// Both lists are indexed by rank. The transfers form one NCCL group, because they wait for each
  /// other.
  void batch_send_recv(const std::vector<Tensor>& sends, const std::vector<Tensor>& receives) {
    const auto ops_of = [&](const std::vector<Tensor>& tensors) {
      std::vector<P2POp> ops;
      for (int peer = 0; peer < size(); ++peer) {
        const Tensor& values = tensors[peer];
        if (values.defined())
          ops.push_back({peer, static_cast<std::byte*>(values.data_ptr()), values.nbytes()});
      }
      return ops;
    };
    const std::vector<P2POp> outgoing = ops_of(sends);
    const std::vector<P2POp> incoming = ops_of(receives);
    if (outgoing.empty() && incoming.empty()) return;
    communicator_->launch([&](Comm comm, c10::Stream stream) {
      Result result = Result::success;
      const auto note = [&](Result next) {
        if (result == Result::success || result == Result::in_progress) result = next;
      };
      for (const auto& [peer, data, bytes] : outgoing)
        note(nccl_.send(data, bytes, peer, comm, stream));
      for (const auto& [peer, data, bytes] : incoming)
        note(nccl_.receive(data, bytes, peer, comm, stream));
      return result;
    });
  }

  device::Nccl& nccl_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace

std::unique_ptr<Transport> nccl_transport(device::Nccl& nccl, Transport& host,
                                          Communicator::Options options) {
  return std::make_unique<NcclTransport>(nccl, host, std::move(options));
}

}  // namespace deepshard::comm
