#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <deepshard/comm/transport/transport.h>
#include <deepshard/kernels/reduce.h>

#include <array>
#include <cstring>

namespace deepshard::comm {
namespace {

using at::Tensor;

class SingleProcess final : public Transport {
 public:
  SingleProcess() : Transport(0, 1) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    kernels::sum_rows(out, in.unsqueeze(0), options.accumulate, options.sum_of_squares);
  }
  void all_gather(const Tensor& /*full*/) override {}
  void all_reduce(const Tensor& /*values*/) override {}
  void broadcast(const Tensor& /*values*/, int /*root*/) override {}
  void all_to_all(std::span<const Tensor> sends, std::span<const Tensor> receives) override {
    receives[0].copy_(sends[0]);
  }
  void send_receive(const Tensor& sent, int /*to*/, const Tensor& received, int /*from*/) override {
    if (sent.defined() && sent.numel() > 0) received.copy_(sent);
  }
};

std::byte* bytes_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

class Piecewise final : public HostTransport {
 public:
  Piecewise(Channel& channel, Bootstrap* root)
      : HostTransport(channel, root), channel_(channel), piece_(piece_bytes(channel.size())) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    const Tensor rows = in.view({size(), out.numel()});
    const auto step = static_cast<int64_t>(piece_ / c10::elementSize(options.comm_dtype));
    for (int64_t at = 0; at < out.numel(); at += step)
      exchange_and_sum(out.slice(0, at, at + step),
                       rows.slice(1, at, at + step).to(options.comm_dtype), options);
  }

  void all_reduce(const Tensor& values) override {
    const auto step = static_cast<int64_t>(piece_) / values.element_size();
    for (int64_t at = 0; at < values.numel(); at += step) {
      const Tensor piece = values.slice(0, at, at + step);
      exchange_and_sum(piece, piece.expand({size(), -1}), {false, values.scalar_type()});
    }
  }

  void all_gather(const Tensor& full) override {
    const size_t chunk = full.nbytes() / size();
    for (size_t at = 0; at < chunk; at += piece_) {
      const size_t bytes = std::min(piece_, chunk - at);
      std::byte* const first = bytes_of(full) + at;
      const auto all = channel_.exchange({first + rank() * chunk, 0, bytes});
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank()) std::memcpy(first + peer * chunk, all[peer], bytes);
      }
    }
  }

  void broadcast(const Tensor& values, int root) override {
    for (size_t at = 0; at < values.nbytes(); at += piece_) {
      const size_t bytes = std::min(piece_, values.nbytes() - at);
      const auto all = channel_.exchange({bytes_of(values) + at, 0, bytes, root});
      if (root != rank()) std::memcpy(bytes_of(values) + at, all[root], bytes);
    }
  }

 private:
  /// Row r of `rows` goes to rank r. Sums in the order of the ranks.
  void exchange_and_sum(const Tensor& out, const Tensor& rows, const SumOptions& options) {
    const auto bytes = [&](int64_t count) {
      return static_cast<size_t>(count * rows.element_size());
    };
    const auto all =
        channel_.exchange({bytes_of(rows), bytes(rows.stride(0)), bytes(rows.size(1))});
    std::vector<Tensor> parts;
    parts.reserve(size());
    for (int peer = 0; peer < size(); ++peer) {
      parts.push_back(peer == rank() ? rows[peer]
                                     : at::from_blob(const_cast<std::byte*>(all[peer]),
                                                     {rows.size(1)}, rows.options()));
    }
    kernels::sum_into(out, parts, options.accumulate, options.sum_of_squares);
  }

  Channel& channel_;
  size_t piece_;
};

/// Returns every rank's value, indexed by rank.
template <class Value>
std::vector<Value> exchange_values(Transport& host, const Value& mine) {
  std::vector<Value> values(host.size(), mine);
  host.all_gather(
      at::from_blob(values.data(), {static_cast<int64_t>(values.size() * sizeof mine)}, at::kByte));
  return values;
}

}  // namespace

void Transport::reduce_scatter_coalesced(std::span<const Reduction> parts) {
  for (const auto& [out, in, options] : parts) reduce_scatter(out, in, options);
}

void Transport::all_gather_coalesced(std::span<const Tensor> parts) {
  for (const Tensor& full : parts) all_gather(full);
}

void Transport::all_reduce(const Tensor& values) {
  const int64_t chunk = (values.numel() + size() - 1) / size();
  const int64_t padding = chunk * size() - values.numel();
  const Tensor full = padding == 0 ? values : at::constant_pad_nd(values, {0, padding});
  reduce_scatter(full.narrow(0, rank() * chunk, chunk), full, {false, values.scalar_type()});
  all_gather(full);
  if (padding > 0) values.copy_(full.narrow(0, 0, values.numel()));
}

void HostTransport::send_receive(const Tensor& sent, int to, const Tensor& received, int from) {
  batch_send_recv(std::vector(sent.defined() ? 1 : 0, Message(to, sent)),
                  std::vector(received.defined() ? 1 : 0, Message(from, received)));
}

void HostTransport::all_to_all(std::span<const Tensor> sends, std::span<const Tensor> receives) {
  const auto with_others = [&](std::span<const Tensor> parts) {
    std::vector<Message> messages;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && parts[peer].numel() > 0) messages.emplace_back(peer, parts[peer]);
    }
    return messages;
  };
  batch_send_recv(with_others(sends), with_others(receives));
  receives[rank()].copy_(sends[rank()]);
}

void HostTransport::batch_send_recv(const std::vector<Message>& sends,
                                    const std::vector<Message>& receives) {
  const auto tensors = std::make_shared<std::vector<Tensor>>();
  const auto ops_of = [&](const std::vector<Message>& messages) {
    std::vector<P2POp> ops;
    for (const auto& [peer, values] : messages) {
      ops.push_back({peer, bytes_of(values), values.nbytes()});
      tensors->push_back(values);
    }
    return ops;
  };
  root_->batch_send_recv(ops_of(sends), ops_of(receives), tensors);
}

std::unique_ptr<Transport> single_process_transport() { return std::make_unique<SingleProcess>(); }

std::unique_ptr<Transport> transport_over(Channel& channel, Bootstrap* root) {
  return std::make_unique<Piecewise>(channel, root);
}

std::vector<std::string> compare(Transport& host, const std::string& operation) {
  const size_t digest = std::hash<std::string>()(operation);
  if (std::ranges::count(exchange_values(host, digest), digest) == host.size()) return {};
  std::array<char, 256> start{};
  operation.copy(start.data(), start.size() - 1);
  std::vector<std::string> texts;
  for (const auto& text : exchange_values(host, start)) texts.emplace_back(text.data());
  return texts;
}

}  // namespace deepshard::comm
