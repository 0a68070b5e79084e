// NCCL's own reductions round 16-bit sums at every hop, in an order that depends on the topology.
// In the deterministic mode it therefore only moves bytes: each rank receives the others' shares of
// its chunk, and adds them itself.
#include <ATen/ops/empty.h>
#include <deepshard/comm/transport/nccl.h>
#include <deepshard/kernels/reduce.h>

#include <map>

namespace deepshard::comm {
namespace {

using at::Tensor;

/// Returns nothing for a type that NCCL cannot add.
std::optional<device::Nccl::Type> nccl_type(at::ScalarType type) {
  using enum device::Nccl::Type;
  static const std::map<at::ScalarType, device::Nccl::Type> types{
      {at::kInt, int32},  {at::kLong, int64},  {at::kHalf, fp16},
      {at::kFloat, fp32}, {at::kDouble, fp64}, {at::kBFloat16, bf16}};
  const auto found = types.find(type);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
}

class NcclTransport final : public Transport {
  using Comm = device::Nccl::Comm;
  using Call = Communicator::Call;

 public:
  NcclTransport(device::Nccl& nccl, Transport& host, bool deterministic,
                Communicator::Options options)
      : Transport(host.rank(), host.size()),
        nccl_(nccl),
        deterministic_(deterministic),
        communicator_(std::make_unique<Communicator>(nccl, host, std::move(options))) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    reduce_scatter_coalesced(std::array{Reduction{out, in, options}});
  }

  void reduce_scatter_coalesced(std::span<const Reduction> parts) override {
    std::vector<Call> calls;
    std::vector<std::pair<const Reduction*, Tensor>> sums;
    std::vector<Reduction> in_rank_order;
    for (const Reduction& part : parts) {
      const at::ScalarType comm_dtype = part.options.comm_dtype;
      const std::optional<device::Nccl::Type> type = nccl_type(comm_dtype);
      if (deterministic_ || !type) {
        in_rank_order.push_back(part);
      } else if (part.out.numel() > 0) {
        const bool is_direct = !part.options.accumulate && part.out.scalar_type() == comm_dtype;
        const Tensor sum = is_direct
                               ? part.out
                               : at::empty(part.out.sizes(), part.out.options().dtype(comm_dtype));
        calls.emplace_back(
            [this, in = part.in.to(comm_dtype), sum, type = *type](Comm comm, c10::Stream stream) {
              return nccl_.reduce_scatter(in.const_data_ptr(), sum.data_ptr(), sum.numel(), type,
                                          comm, stream);
            });
        if (!is_direct || part.options.sum_of_squares.defined()) sums.emplace_back(&part, sum);
      }
    }
    communicator_->launch(calls);
    for (const auto& [part, sum] : sums) {
      kernels::sum_rows(part->out, sum.unsqueeze(0), part->options.accumulate,
                        part->options.sum_of_squares);
    }
    reduce_scatter_in_rank_order(in_rank_order);
  }

  void all_gather(const Tensor& full) override { all_gather_coalesced({&full, 1}); }

  void all_gather_coalesced(std::span<const Tensor> parts) override {
    std::vector<Call> calls;
    for (const Tensor& full : parts) {
      if (full.numel() > 0)
        calls.push_back(gather(full.view({size(), full.numel() / size()})[rank()], full));
    }
    communicator_->launch(calls);
  }

  void all_reduce(const Tensor& values) override {
    if (values.numel() == 0) return;
    const std::optional<device::Nccl::Type> type = nccl_type(values.scalar_type());
    if (deterministic_ || !type) return all_reduce_in_rank_order(values);
    communicator_->launch({[&](Comm comm, c10::Stream stream) {
      return nccl_.all_reduce(values.data_ptr(), values.numel(), *type, comm, stream);
    }});
  }

  void broadcast(const Tensor& values, int root) override {
    if (values.numel() == 0) return;
    void* const data = values.data_ptr();
    communicator_->launch({[&](Comm comm, c10::Stream stream) {
      return nccl_.broadcast(data, values.nbytes(), root, comm, stream);
    }});
  }

  void all_to_all(std::span<const Tensor> sends, std::span<const Tensor> receives) override {
    std::vector<Call> calls;
    for (int peer = 0; peer < size(); ++peer) {
      if (sends[peer].numel() > 0) calls.push_back(send(sends[peer], peer));
      if (receives[peer].numel() > 0) calls.push_back(receive(receives[peer], peer));
    }
    communicator_->launch(calls);
  }

  void send_receive(const Tensor& sent, int to, const Tensor& received, int from) override {
    std::vector<Call> calls;
    if (sent.defined() && sent.numel() > 0) calls.push_back(send(sent, to));
    if (received.defined() && received.numel() > 0) calls.push_back(receive(received, from));
    communicator_->launch(calls);
  }

  void check() const override { communicator_->check(); }
  void abort() override { communicator_->abort(); }

 private:
  static constexpr int64_t kMostBytes = int64_t{512} << 20;  // the largest temporary

  /// The transfers of as many pieces as fit the temporaries form one NCCL group.
  void reduce_scatter_in_rank_order(const std::vector<Reduction>& parts) {
    std::vector<Call> calls;
    std::vector<Reduction> pieces;  // each `in` has a row from every rank
    int64_t bytes = 0;
    const auto flush = [&] {
      communicator_->launch(std::exchange(calls, {}));
      for (const auto& [out, rows, options] : std::exchange(pieces, {}))
        kernels::sum_rows(out, rows, options.accumulate, options.sum_of_squares);
      bytes = 0;
    };
    for (const auto& [out, in, options] : parts) {
      const Tensor rows = in.view({size(), out.numel()});
      const auto element = static_cast<int64_t>(c10::elementSize(options.comm_dtype));
      const int64_t step = kMostBytes / size() / element;
      for (int64_t at = 0; at < out.numel(); at += step) {
        const Tensor piece = rows.slice(1, at, at + step);
        if (bytes + piece.numel() * element > kMostBytes) flush();
        bytes += piece.numel() * element;
        const Tensor shares = piece.to(options.comm_dtype);
        const Tensor received = at::empty(shares.sizes(), shares.options());
        for (int peer = 0; peer < size(); ++peer)
          calls.insert(calls.end(), {send(shares[peer], peer), receive(received[peer], peer)});
        pieces.push_back({out.slice(0, at, at + step), received, options});
      }
    }
    flush();
  }

  void all_reduce_in_rank_order(const Tensor& values) {
    const auto bytes = static_cast<int64_t>(values.nbytes()) * size();
    // One round beats two while that costs no more traffic, or hardly any time.
    if (bytes > (size() == 2 ? kMostBytes : 1 << 20)) return Transport::all_reduce(values);
    const Tensor all = at::empty({size(), values.numel()}, values.options());
    communicator_->launch({gather(values, all)});
    kernels::sum_rows(values, all, false, {});
  }

  Call gather(const Tensor& shard, const Tensor& all) const {
    return [this, from = shard.const_data_ptr(), to = all.data_ptr(), bytes = shard.nbytes()](
               Comm comm, c10::Stream stream) {
      return nccl_.all_gather(from, to, bytes, comm, stream);
    };
  }

  Call send(const Tensor& values, int peer) const {
    return [this, values, peer](Comm comm, c10::Stream stream) {
      return nccl_.send(values.const_data_ptr(), values.nbytes(), peer, comm, stream);
    };
  }

  Call receive(const Tensor& values, int peer) const {
    return [this, values, peer](Comm comm, c10::Stream stream) {
      return nccl_.receive(values.data_ptr(), values.nbytes(), peer, comm, stream);
    };
  }

  device::Nccl& nccl_;
  bool deterministic_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace

std::unique_ptr<Transport> nccl_transport(device::Nccl& nccl, Transport& host, bool deterministic,
                                          Communicator::Options options) {
  return std::make_unique<NcclTransport>(nccl, host, deterministic, std::move(options));
}

}  // namespace deepshard::comm
