#include <ATen/ops/from_blob.h>
#include <deepshard/comm/transport/pairing.h>
#include <deepshard/common/fail.h>

namespace deepshard::comm {
namespace {

struct End {
  int64_t peer = 0;
  int64_t count = 0;  // 0 if there is no message
  int64_t type = 0;

  static End of(const at::Tensor& values, int peer) {
    if (!values.defined() || values.numel() == 0) return {};
    return {peer, values.numel(), static_cast<int64_t>(values.scalar_type())};
  }

  bool operator==(const End&) const = default;

  std::string describe(std::string_view preposition) const {
    if (count == 0) return "nothing";
    return fmt::format("{} {} {} rank {}", count, c10::toString(static_cast<at::ScalarType>(type)),
                       preposition, peer);
  }
};

}  // namespace

void require_pairs(Transport& host, const at::Tensor& sent, int to, const at::Tensor& received,
                   int from) {
  using Ends = std::array<End, 2>;
  std::vector<Ends> all(host.size(), {End::of(sent, to), End::of(received, from)});
  host.all_gather(
      at::from_blob(all.data(), {static_cast<int64_t>(all.size() * sizeof(Ends))}, at::kByte));
  for (int64_t rank = 0; rank < host.size(); ++rank) {
    for (const size_t side : {0, 1}) {
      const auto [peer, count, type] = all[rank][side];
      if (count == 0) continue;
      if (peer < 0 || peer >= host.size()) fail("there is no rank {} among {}", peer, host.size());
      if (all[peer][1 - side] == End{rank, count, type}) continue;
      const int64_t sender = side == 0 ? rank : peer;
      const int64_t receiver = side == 0 ? peer : rank;
      fail("rank {} sends {}, but rank {} expects {}", sender, all[sender][0].describe("to"),
           receiver, all[receiver][1].describe("from"));
    }
  }
}

}  // namespace deepshard::comm
