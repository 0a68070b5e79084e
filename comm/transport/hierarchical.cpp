#include <ATen/ops/empty.h>
#include <deepshard/comm/transport/hierarchical.h>
#include <deepshard/kernels/reduce.h>

#include <algorithm>

namespace deepshard::comm {
namespace {

using at::Tensor;

/// A host's sums are not rounded to 16 bits before the other hosts' are added.
at::ScalarType widened(at::ScalarType wire) {
  return at::isFloatingType(wire) && c10::elementSize(wire) < 4 ? at::kFloat : wire;
}

class Hierarchical final : public HostTransport {
 public:
  Hierarchical(Bootstrap& root, Channel* near, Hosts hosts)
      : HostTransport(root, &root),
        hosts_(std::move(hosts)),
        here_(hosts_.host_of(rank())),
        near_(near != nullptr ? transport_over(*near, nullptr) : single_process_transport()) {
    for (const int member : hosts_.members(here_)) clients_.push_back(hosts_.clients(member));
  }

  void reduce_scatter(const Tensor& out, const Tensor& in, const Summing& how) override {
    const Tensor rows = in.view({size(), out.numel()});
    const int64_t step = batch_bytes() / static_cast<int64_t>(c10::elementSize(widened(how.wire)));
    for (int64_t at = 0; at < out.numel(); at += step) {
      const Tensor piece = out.slice(0, at, at + step);
      const std::vector<Message> sums = sum_within_host(rows.slice(1, at, at + step), how.wire);
      std::vector<Message> receives;
      std::vector<Tensor> parts(hosts_.count(), sums.front().second);
      for (int host = 0; host < hosts_.count(); ++host) {
        if (host == here_) continue;
        parts[host] = at::empty({piece.numel()}, sum_type(host, how.wire));
        receives.emplace_back(hosts_.agent(host, rank()), parts[host]);
      }
      batch_send_recv({sums.begin() + 1, sums.end()}, receives);
      for (Tensor& part : parts) part = part.to(widened(how.wire));
      kernels::sum_into(piece, parts, how.accumulate, how.squares);
    }
  }

  void all_gather(const Tensor& whole) override {
    const Tensor rows = whole.view({size(), whole.numel() / size()});
    std::vector<Message> receives;
    for (const int client : std::span(own_clients()).subspan(1))
      receives.emplace_back(client, rows[client]);
    batch_send_recv(to_agents(rows[rank()]), receives);
    const int64_t step = batch_bytes() / whole.element_size();
    for (int64_t at = 0; near_->size() > 1 && at < rows.size(1); at += step)
      spread_within_host(rows.slice(1, at, at + step));
  }

  void broadcast(const Tensor& values, int root) override {
    if (rank() == root) {
      batch_send_recv(to_agents(values), {});
    } else if (hosts_.agent(here_, root) == rank()) {
      batch_send_recv({}, {{root, values}});
    }
    near_->broadcast(values, hosts_.turn(here_, root));
  }

 private:
  /// Of each chunk at a time: enough to hide the network's latency, and little to hold.
  int64_t batch_bytes() const { return std::clamp((8 << 20) / size(), 128 << 10, 1 << 20); }

  const std::vector<int>& own_clients() const { return clients_[near_->rank()]; }
  /// The first rank has the most.
  size_t turns() const { return clients_.front().size(); }

  at::ScalarType sum_type(int host, at::ScalarType wire) const {
    return hosts_.members(host).size() == 1 ? wire : widened(wire);
  }

  std::vector<Message> to_agents(const Tensor& values) const {
    std::vector<Message> sends;
    for (int host = 0; host < hosts_.count(); ++host) {
      if (host != here_) sends.emplace_back(hosts_.agent(host, rank()), values);
    }
    return sends;
  }

  /// For each of this rank's clients, this host's sum of that client's row.
  std::vector<Message> sum_within_host(const Tensor& rows, at::ScalarType wire) {
    const Tensor tray = at::empty({near_->size(), rows.size(1)}, wire);
    std::vector<Message> sums;
    for (size_t turn = 0; turn < turns(); ++turn) {
      for (int member = 0; member < near_->size(); ++member) {
        if (turn < clients_[member].size()) tray[member].copy_(rows[clients_[member][turn]]);
      }
      const Tensor sum = at::empty({rows.size(1)}, sum_type(here_, wire));
      near_->reduce_scatter(sum, tray.view(-1), {false, wire});
      if (turn < own_clients().size()) sums.emplace_back(own_clients()[turn], sum);
    }
    return sums;
  }

  /// Each rank has its clients' rows, and gets the rest.
  void spread_within_host(const Tensor& rows) {
    const Tensor tray = at::empty({near_->size(), rows.size(1)}, rows.options());
    for (size_t turn = 0; turn < turns(); ++turn) {
      if (turn < own_clients().size()) tray[near_->rank()].copy_(rows[own_clients()[turn]]);
      near_->all_gather(tray.view(-1));
      for (int member = 0; member < near_->size(); ++member) {
        if (member != near_->rank() && turn < clients_[member].size())
          rows[clients_[member][turn]].copy_(tray[member]);
      }
    }
  }

  Hosts hosts_;
  int here_;
  std::unique_ptr<Transport> near_;
  std::vector<std::vector<int>> clients_;  // of each of this host's ranks
};

}  // namespace

std::unique_ptr<Transport> hierarchical_transport(Bootstrap& root, Channel* near, Hosts hosts) {
  return std::make_unique<Hierarchical>(root, near, std::move(hosts));
}

}  // namespace deepshard::comm
