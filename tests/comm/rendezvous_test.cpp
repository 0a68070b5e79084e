#include <deepshard/comm/bootstrap/rendezvous.h>
#include <deepshard/comm/mesh.h>
#include <deepshard/tests/support/ranks.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <barrier>
#include <thread>

namespace deepshard::testing {
namespace {

constexpr int kThreadRanks = 3;

struct Meeting {
  std::barrier<> barrier{kThreadRanks};
  std::array<comm::Round, kThreadRanks> rounds{};
};

/// A back end without MPI, whose ranks are threads. All its groups have all the ranks.
class ThreadBootstrap final : public comm::Bootstrap {
 public:
  ThreadBootstrap(Meeting& meeting, int rank, comm::Seconds timeout)
      : Bootstrap(rank, kThreadRanks, timeout), meeting_(meeting) {}

  std::string_view name() const override { return "threads"; }
  std::span<const std::byte* const> exchange(const comm::Round& round) override {
    meeting_.rounds[rank()] = round;
    meeting_.barrier.arrive_and_wait();
    for (int peer = 0; peer < size(); ++peer) {
      if (round.only_sender.value_or(peer) != peer) continue;
      const std::byte* sent = meeting_.rounds[peer].data + rank() * round.stride;
      received_[peer].assign(sent, sent + round.bytes);
      places_[peer] = received_[peer].data();
    }
    meeting_.barrier.arrive_and_wait();
    return places_;
  }
  std::unique_ptr<Bootstrap> split(int /*color*/, comm::Seconds timeout) override {
    return std::make_unique<ThreadBootstrap>(meeting_, rank(), timeout);
  }
  void batch_send_recv(std::span<const comm::P2POp> /*sends*/,
                       std::span<const comm::P2POp> /*receives*/,
                       std::shared_ptr<const void> /*memory*/) override {
    ADD_FAILURE() << "this test sends nothing from point to point";
  }
  bool supports_async() const override { return false; }
  void announce_leaving() override {}
  bool has_left(int /*peer*/) override { return false; }
  void post(int /*peer*/, std::string /*message*/) override {}
  std::optional<std::string> collect() override { return std::nullopt; }

 private:
  Meeting& meeting_;
  std::array<std::vector<std::byte>, kThreadRanks> received_;
  std::array<const std::byte*, kThreadRanks> places_{};
};

struct ThreadRendezvous final : comm::Rendezvous {
  ThreadRendezvous(Meeting& shared, int its_rank) : meeting(shared), rank(its_rank) {}
  std::unique_ptr<comm::Bootstrap> connect(comm::Seconds timeout) override {
    return std::make_unique<ThreadBootstrap>(meeting, rank, timeout);
  }
  bool covers_launch() const override { return false; }

  Meeting& meeting;
  int rank;
};

TEST(Rendezvous, AnotherBackEndThanMpiGivesGroupsThatSum) {
  Meeting meeting;
  std::vector<std::jthread> threads;
  threads.reserve(kThreadRanks);
  for (int rank = 0; rank < kThreadRanks; ++rank) {
    threads.emplace_back([&meeting, rank] {
      ThreadRendezvous rendezvous(meeting, rank);
      const Group all = Group::connect(rendezvous);
      for (const Group& group : {all, all.split(0, {})}) {
        const at::Tensor values = torch::arange(5, torch::kFloat) * (rank + 1);
        group.all_reduce(values);
        EXPECT_TRUE(values.equal(torch::arange(5, torch::kFloat) * 6));
      }
    });
  }
}

TEST(RanksMesh, TheRanksAlongItsNamedAxesGiveTheWorldsRank) {
  const int ranks = world().size();
  for (int tensor = 1; tensor <= ranks; ++tensor) {
    for (int stages = 1; stages * tensor <= ranks; ++stages) {
      if (ranks % (stages * tensor) != 0) continue;
      const Mesh mesh(new_group(), {tensor, stages}, {});
      int rank = 0;
      for (const MeshAxis axis : {MeshAxis::pipeline, MeshAxis::data, MeshAxis::tensor})
        rank = rank * mesh[axis].size() + mesh[axis].rank();
      EXPECT_EQ(rank, world().rank());
      EXPECT_EQ(mesh[MeshAxis::tensor].size(), tensor);
      EXPECT_EQ(mesh[MeshAxis::pipeline].size(), stages);
    }
  }
}

}  // namespace
}  // namespace deepshard::testing
