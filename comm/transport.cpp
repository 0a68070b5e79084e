#include <ATen/ops/from_blob.h>
#include <deepshard/comm/transport.h>
#include <deepshard/device/sum.h>

#include <array>
#include <cstring>

namespace deepshard::comm {
namespace {

using at::Tensor;

class SingleProcess final : public Transport {
 public:
  std::vector<std::string> compare(const std::string& /*operation*/) override { return {}; }
  double reduce_scatter(const Tensor& out, const Tensor& in, bool accumulate,
                        at::ScalarType /*wire*/) override {
    return device::sum_into(out, {&in, 1}, accumulate);
  }
  void all_gather(const Tensor& /*whole*/) override {}
  void all_reduce(const Tensor& /*values*/) override {}
  void broadcast(const Tensor& /*values*/, int /*root*/) override {}
};

std::byte* bytes_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

class Piecewise final : public Transport {
 public:
  explicit Piecewise(Link& link) : link_(link), piece_(piece_bytes(link.size())) {}

  std::vector<std::string> compare(const std::string& operation) override {
    struct Tag {
      size_t digest;
      std::array<char, 184> text;
    } mine{std::hash<std::string>()(operation), {}};
    operation.copy(mine.text.data(), mine.text.size() - 1);
    const auto all = link_.exchange({reinterpret_cast<std::byte*>(&mine), 0, sizeof mine});
    const auto tag_of = [&](int peer) -> const Tag& {
      return peer == link_.rank() ? mine : *reinterpret_cast<const Tag*>(all[peer]);
    };
    bool same = true;
    for (int peer = 0; peer < link_.size(); ++peer)
      same = same && tag_of(peer).digest == mine.digest;
    std::vector<std::string> texts;
    for (int peer = 0; !same && peer < link_.size(); ++peer)
      texts.emplace_back(tag_of(peer).text.data());
    return texts;
  }

  double reduce_scatter(const Tensor& out, const Tensor& in, bool accumulate,
                        at::ScalarType wire) override {
    const Tensor rows = in.view({link_.size(), out.numel()});
    const auto step = static_cast<int64_t>(piece_ / c10::elementSize(wire));
    double squares = 0;
    for (int64_t at = 0; at < out.numel(); at += step) {
      const Tensor pieces = rows.slice(1, at, at + step).to(at::kCPU, wire);
      squares += exchange_and_sum(out.slice(0, at, at + step), pieces, accumulate);
    }
    return squares;
  }

  void all_reduce(const Tensor& values) override {
    const auto step = static_cast<int64_t>(piece_) / values.element_size();
    for (int64_t at = 0; at < values.numel(); at += step) {
      const Tensor piece = values.slice(0, at, at + step);
      exchange_and_sum(piece, piece.cpu().expand({link_.size(), -1}), false);
    }
  }

  void all_gather(const Tensor& whole) override {
    const Tensor host = whole.cpu();
    const size_t chunk = host.nbytes() / link_.size();
    for (size_t at = 0; at < chunk; at += piece_) {
      const size_t bytes = std::min(piece_, chunk - at);
      std::byte* const first = bytes_of(host) + at;
      const auto all = link_.exchange({first + link_.rank() * chunk, 0, bytes});
      for (int peer = 0; peer < link_.size(); ++peer) {
        if (peer != link_.rank()) std::memcpy(first + peer * chunk, all[peer], bytes);
      }
    }
    if (!whole.is_cpu()) whole.copy_(host);
  }

  void broadcast(const Tensor& values, int root) override {
    const Tensor host = values.cpu();
    for (size_t at = 0; at < host.nbytes(); at += piece_) {
      const size_t bytes = std::min(piece_, host.nbytes() - at);
      const auto all = link_.exchange({bytes_of(host) + at, 0, bytes, root});
      if (root != link_.rank()) std::memcpy(bytes_of(host) + at, all[root], bytes);
    }
    if (!values.is_cpu()) values.copy_(host);
  }

 private:
  /// Row r of `rows` goes to rank r. Sums in the order of the ranks.
  double exchange_and_sum(const Tensor& out, const Tensor& rows, bool accumulate) {
    const auto bytes = [&](int64_t count) {
      return static_cast<size_t>(count * rows.element_size());
    };
    const auto all = link_.exchange({bytes_of(rows), bytes(rows.stride(0)), bytes(rows.size(1))});
    std::vector<Tensor> parts;
    for (int peer = 0; peer < link_.size(); ++peer) {
      const Tensor part = peer == link_.rank() ? rows[peer]
                                               : at::from_blob(const_cast<std::byte*>(all[peer]),
                                                               {rows.size(1)}, rows.options());
      parts.push_back(part.to(out.device()));
    }
    return device::sum_into(out, parts, accumulate);
  }

  Link& link_;
  size_t piece_;
};

}  // namespace

std::unique_ptr<Transport> single_process_transport() { return std::make_unique<SingleProcess>(); }

std::unique_ptr<Transport> transport_over(Link& link) { return std::make_unique<Piecewise>(link); }

}  // namespace deepshard::comm
