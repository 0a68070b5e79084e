#include <ATen/ops/zeros.h>
#include <deepshard/comm/transport/staged.h>
#include <deepshard/device/memory/pinned.h>

namespace deepshard::comm {
namespace {

using at::Tensor;

class Staged final : public Transport {
 public:
  explicit Staged(Transport& host) : Transport(host.rank(), host.size()), host_(host) {}

  void reduce_scatter(const Tensor& out, const Tensor& in, const SumOptions& options) override {
    const Tensor sum_of_squares = at::zeros({}, at::kDouble);
    for_each_piece(in.view({size(), out.numel()}), [&](const Tensor& rows, int64_t at) {
      const Tensor piece = out.narrow(0, at, rows.size(1));
      const Tensor sum = options.accumulate ? fetch(piece) : allocate_like(piece);
      host_.reduce_scatter(sum, fetch(rows).view(-1),
                           {options.accumulate, options.comm_dtype, sum_of_squares});
      piece.copy_(sum);
    });
    if (options.sum_of_squares.defined()) options.sum_of_squares.add_(sum_of_squares.item());
  }

  void all_gather(const Tensor& full) override {
    for_each_piece(full.view({size(), full.numel() / size()}), [&](const Tensor& rows, int64_t) {
      const Tensor staged = allocate_like(rows);
      staged[rank()].copy_(rows[rank()]);
      host_.all_gather(staged.view(-1));
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank()) rows[peer].copy_(staged[peer]);
      }
    });
  }

  void all_reduce(const Tensor& values) override {
    for_each_piece(values.unsqueeze(0), [&](const Tensor& piece, int64_t) {
      const Tensor staged = fetch(piece);
      host_.all_reduce(staged.view(-1));
      piece.copy_(staged);
    });
  }

  void broadcast(const Tensor& values, int root) override {
    for_each_piece(values.unsqueeze(0), [&](const Tensor& piece, int64_t) {
      const Tensor staged = rank() == root ? fetch(piece) : allocate_like(piece);
      host_.broadcast(staged.view(-1), root);
      if (rank() != root) piece.copy_(staged);
    });
  }

  void all_to_all(std::span<const Tensor> sends, std::span<const Tensor> receives) override {
    std::vector<Tensor> outgoing(size());
    std::vector<Tensor> incoming(size());
    std::ranges::transform(sends, outgoing.begin(), fetch);
    std::ranges::transform(receives, incoming.begin(), allocate_like);
    host_.all_to_all(outgoing, incoming);
    for (int peer = 0; peer < size(); ++peer) receives[peer].copy_(incoming[peer]);
  }

  void send_receive(const Tensor& sent, int to, const Tensor& received, int from) override {
    const Tensor staged = received.defined() ? allocate_like(received) : received;
    host_.send_receive(sent.defined() ? fetch(sent) : sent, to, staged, from);
    if (received.defined()) received.copy_(staged);
  }

 private:
  static Tensor allocate_like(const Tensor& values) {
    return device::empty_pinned(values.sizes(), values.scalar_type());
  }

  /// Copies to pinned memory. Strided values go a row at a time, or LibTorch would first gather the
  /// rows on the device.
  static Tensor fetch(const Tensor& values) {
    Tensor staged = allocate_like(values);
    if (values.is_contiguous()) return staged.copy_(values);
    for (int64_t row = 0; row < values.size(0); ++row) staged[row].copy_(values[row]);
    return staged;
  }

  /// Calls `work` on a few columns at a time, which bounds the pinned memory.
  static void for_each_piece(const Tensor& rows,
                             const std::function<void(const Tensor&, int64_t at)>& work) {
    constexpr int64_t kMostBytes = int64_t{16} << 20;
    const int64_t step = kMostBytes / rows.size(0) / rows.element_size();
    for (int64_t at = 0; at < rows.size(1); at += step) work(rows.slice(1, at, at + step), at);
  }

  Transport& host_;
};

}  // namespace

std::unique_ptr<Transport> staged_transport(Transport& host) {
  return std::make_unique<Staged>(host);
}

}  // namespace deepshard::comm
