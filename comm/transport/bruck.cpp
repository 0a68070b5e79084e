#include <ATen/ops/empty.h>
#include <deepshard/comm/transport/bruck.h>
#include <deepshard/kernels/reduce.h>

#include <cstring>

namespace deepshard::comm {
namespace {

using at::Tensor;

class Bruck final : public HostTransport {
 public:
  Bruck(Bootstrap& root, std::unique_ptr<Transport> large, Hosts hosts)
      : HostTransport(root, &root), large_(std::move(large)), hosts_(std::move(hosts)) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    large_->reduce_scatter(out, in, options);
  }

  void all_gather(const Tensor& full) override {
    if (!is_small(full.nbytes() / size())) return large_->all_gather(full);
    const Tensor rows = full.view({size(), full.numel() / size()});
    gather(rows[rank()], rows);
  }

  void all_reduce(const Tensor& values) override {
    if (!is_small(values.nbytes())) return large_->all_reduce(values);
    const Tensor rows = at::empty({size(), values.numel()}, values.options());
    gather(values, rows);
    const bool is_narrow = values.is_floating_point() && values.element_size() < 4;
    std::vector<Tensor> sums;
    for (int host = 0; host < hosts_.count(); ++host) {
      std::vector<Tensor> parts;
      for (const int member : hosts_.members(host)) parts.push_back(rows[member]);
      sums.push_back(at::empty({values.numel()}, is_narrow ? at::kFloat : values.scalar_type()));
      kernels::sum_into(sums.back(), parts, false, {});
    }
    kernels::sum_into(values, sums, false, {});
  }

  void broadcast(const Tensor& values, int root) override { large_->broadcast(values, root); }

 private:
  /// The limit is for one rank's share, so that a message stays small however many ranks there are.
  static bool is_small(size_t bytes) { return bytes > 0 && bytes <= 16 << 10; }

  /// Each round doubles the rows that a rank has. Row i of `known` is that of rank() + i.
  void gather(const Tensor& mine, const Tensor& rows) {
    const size_t bytes = mine.nbytes();
    const Tensor known = at::empty({size(), static_cast<int64_t>(bytes)}, at::kByte);
    auto* const first = static_cast<std::byte*>(known.data_ptr());
    std::memcpy(first, mine.const_data_ptr(), bytes);
    for (int count = 1; count < size(); count *= 2) {
      const int more = std::min(count, size() - count);
      batch_send_recv({{(rank() + size() - count) % size(), known.narrow(0, 0, more)}},
                      {{(rank() + count) % size(), known.narrow(0, count, more)}});
    }
    auto* const all = static_cast<std::byte*>(rows.data_ptr());
    std::memcpy(all + rank() * bytes, first, (size() - rank()) * bytes);
    std::memcpy(all, first + (size() - rank()) * bytes, rank() * bytes);
  }

  std::unique_ptr<Transport> large_;
  Hosts hosts_;
};

}  // namespace

std::unique_ptr<Transport> bruck_transport(Bootstrap& root, std::unique_ptr<Transport> large,
                                           Hosts hosts) {
  return std::make_unique<Bruck>(root, std::move(large), std::move(hosts));
}

}  // namespace deepshard::comm
