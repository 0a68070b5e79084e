#include <ATen/ops/empty.h>
#include <deepshard/comm/transport/hierarchical.h>
#include <deepshard/kernels/reduce.h>

#include <algorithm>

namespace deepshard::comm {
namespace {

using at::Tensor;

/// Returns the type of a host's sums, which are not rounded to 16 bits before the other hosts' sums
/// are added.
at::ScalarType widened(at::ScalarType comm_dtype) {
  return at::isFloatingType(comm_dtype) && c10::elementSize(comm_dtype) < 4 ? at::kFloat
                                                                            : comm_dtype;
}

class Hierarchical final : public HostTransport {
 public:
  Hierarchical(Bootstrap& root, Channel* local, Hosts hosts)
      : HostTransport(root, &root),
        hosts_(std::move(hosts)),
        here_(hosts_.host_of(rank())),
        local_(local != nullptr ? transport_over(*local, nullptr) : single_process_transport()) {
    for (const int member : hosts_.members(here_)) clients_.push_back(hosts_.clients(member));
  }

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    const Tensor rows = in.view({size(), out.numel()});
    const int64_t step =
        batch_bytes() / static_cast<int64_t>(c10::elementSize(widened(options.comm_dtype)));
    for (int64_t at = 0; at < out.numel(); at += step) {
      const Tensor piece = out.slice(0, at, at + step);
      const std::vector<Message> sums =
          sum_within_host(rows.slice(1, at, at + step), options.comm_dtype);
      std::vector<Message> receives;
      std::vector<Tensor> parts(hosts_.count(), sums.front().second);
      for (int host = 0; host < hosts_.count(); ++host) {
        if (host == here_) continue;
        parts[host] = at::empty({piece.numel()}, sum_type(host, options.comm_dtype));
        receives.emplace_back(hosts_.agent(host, rank()), parts[host]);
      }
      batch_send_recv({sums.begin() + 1, sums.end()}, receives);
      for (Tensor& part : parts) part = part.to(widened(options.comm_dtype));
      kernels::sum_into(piece, parts, options.accumulate, options.sum_of_squares);
    }
  }

  void all_gather(const Tensor& full) override {
    const Tensor rows = full.view({size(), full.numel() / size()});
    std::vector<Message> receives;
    for (const int client : std::span(own_clients()).subspan(1))
      receives.emplace_back(client, rows[client]);
    batch_send_recv(to_agents(rows[rank()]), receives);
    const int64_t step = batch_bytes() / full.element_size();
    for (int64_t at = 0; local_->size() > 1 && at < rows.size(1); at += step)
      gather_within_host(rows.slice(1, at, at + step));
  }

  void broadcast(const Tensor& values, int root) override {
    if (rank() == root) {
      batch_send_recv(to_agents(values), {});
    } else if (hosts_.agent(here_, root) == rank()) {
      batch_send_recv({}, {{root, values}});
    }
    local_->broadcast(values, hosts_.turn(here_, root));
  }

 private:
  /// Returns how many bytes of each chunk move at a time: enough to hide the network's latency, but
  /// little memory.
  int64_t batch_bytes() const { return std::clamp((8 << 20) / size(), 128 << 10, 1 << 20); }

  const std::vector<int>& own_clients() const { return clients_[local_->rank()]; }
  /// Returns the largest number of clients of any rank here, which is the first rank's.
  size_t turns() const { return clients_.front().size(); }

  at::ScalarType sum_type(int host, at::ScalarType comm_dtype) const {
    return hosts_.members(host).size() == 1 ? comm_dtype : widened(comm_dtype);
  }

  std::vector<Message> to_agents(const Tensor& values) const {
    std::vector<Message> sends;
    for (int host = 0; host < hosts_.count(); ++host) {
      if (host != here_) sends.emplace_back(hosts_.agent(host, rank()), values);
    }
    return sends;
  }

  /// Returns, for each of this rank's clients, this host's sum of that client's row.
  std::vector<Message> sum_within_host(const Tensor& rows, at::ScalarType comm_dtype) {
    const Tensor buffer = at::empty({local_->size(), rows.size(1)}, comm_dtype);
    std::vector<Message> sums;
    for (size_t turn = 0; turn < turns(); ++turn) {
      for (int member = 0; member < local_->size(); ++member) {
        if (turn < clients_[member].size()) buffer[member].copy_(rows[clients_[member][turn]]);
      }
      const Tensor sum = at::empty({rows.size(1)}, sum_type(here_, comm_dtype));
      local_->reduce_scatter(sum, buffer.view(-1), {false, comm_dtype});
      if (turn < own_clients().size()) sums.emplace_back(own_clients()[turn], sum);
    }
    return sums;
  }

  /// Fills in the rows that this rank lacks. Each rank starts with its clients' rows.
  void gather_within_host(const Tensor& rows) {
    const Tensor buffer = at::empty({local_->size(), rows.size(1)}, rows.options());
    for (size_t turn = 0; turn < turns(); ++turn) {
      if (turn < own_clients().size()) buffer[local_->rank()].copy_(rows[own_clients()[turn]]);
      local_->all_gather(buffer.view(-1));
      for (int member = 0; member < local_->size(); ++member) {
        if (member != local_->rank() && turn < clients_[member].size())
          rows[clients_[member][turn]].copy_(buffer[member]);
      }
    }
  }

  Hosts hosts_;
  int here_;
  std::unique_ptr<Transport> local_;
  std::vector<std::vector<int>> clients_;  // of each of this host's ranks
};

}  // namespace

std::unique_ptr<Transport> hierarchical_transport(Bootstrap& root, Channel* local, Hosts hosts) {
  return std::make_unique<Hierarchical>(root, local, std::move(hosts));
}

}  // namespace deepshard::comm
