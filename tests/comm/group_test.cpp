#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>

#include <thread>

namespace deepshard::testing {
namespace {

using at::Tensor;

Tensor values_of(int rank, int64_t size, at::ScalarType type) {
  return (at::randn({size}, at::detail::createCPUGenerator(rank + 1)) * 100).to(type);
}

/// In the order of the ranks, and in fp32 if the type is narrower.
Tensor ordered_sum(int ranks, int64_t size, at::ScalarType type) {
  const at::ScalarType wide = c10::elementSize(type) == 2 ? at::kFloat : type;
  Tensor sum = at::zeros({size}, wide);
  for (int rank = 0; rank < ranks; ++rank) sum += values_of(rank, size, type).to(wide);
  return sum.to(type);
}

TEST(RanksGroup, CollectivesAreExactForEveryTypeAndLength) {
  const Group group = new_group();
  const int me = group.rank();
  const int ranks = group.size();
  for (const auto type : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong}) {
    for (const int64_t chunk : {0, 1, 7, 65'536, 140'001}) {
      SCOPED_TRACE(std::string(c10::toString(type)) + std::to_string(chunk));
      const Call call{"test", chunk % 2 == 1};
      const int64_t size = chunk * ranks;
      const Tensor sum = ordered_sum(ranks, size, type);

      const Tensor out = at::zeros({chunk}, type);
      const double squares = group.reduce_scatter(out, values_of(me, size, type), {}, call).wait();
      EXPECT_TRUE(identical(out, sum.narrow(0, me * chunk, chunk)));
      EXPECT_NEAR(squares, out.to(at::kDouble).square().sum().item<double>(), squares * 1e-12);

      const Tensor whole = at::zeros({size}, type);
      whole.narrow(0, me * chunk, chunk).copy_(out);
      group.all_gather(whole, call).wait();
      EXPECT_TRUE(identical(whole, sum));

      const Tensor reduced = values_of(me, size, type);
      group.all_reduce(reduced, call).wait();
      EXPECT_TRUE(identical(reduced, sum));

      const Tensor sent = values_of(me, size, type);
      group.broadcast(sent, ranks - 1, call).wait();
      EXPECT_TRUE(identical(sent, values_of(ranks - 1, size, type)));
    }
  }
}

TEST(RanksGroup, CarriesMoreThanTwoToTheThirtyOneElements) {
  if (world().size() != 2) GTEST_SKIP() << "each rank needs 2 GiB";
  const Group group = new_group();
  const int64_t half = (int64_t{1} << 30) + 3;
  const Tensor whole = at::full({2 * half}, group.rank() + 1, at::kByte);
  const auto holds = [&](int64_t begin, int value) {
    const auto [lowest, highest] = whole.narrow(0, begin, half).aminmax();
    return lowest.item<int>() == value && highest.item<int>() == value;
  };
  group.all_gather(whole);
  EXPECT_TRUE(holds(0, 1) && holds(half, 2));
  whole.mul_(group.rank() + 3);
  group.broadcast(whole, 1);
  EXPECT_TRUE(holds(0, 4) && holds(half, 8));
}

TEST(RanksGroup, BackgroundWorkProgressesWithoutAnyCall) {
  if (world().size() == 1) GTEST_SKIP();
  const Group group = new_group();
  const Tensor values = at::full({1 << 21}, 1.0);
  // Rank 0 must return from the call before the others have even made theirs.
  if (group.rank() != 0) world().barrier();
  const Work work = group.all_reduce(values, {"test", true});
  if (group.rank() == 0) {
    EXPECT_FALSE(work.done());
    world().barrier();
  }
  while (!work.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_TRUE(close(values, at::full({1 << 21}, group.size()), 0));
}

TEST(RanksGroup, DifferentCallsFailOnAllRanks) {
  if (world().size() == 1) GTEST_SKIP();
  const Group group = new_group();
  EXPECT_TRUE(fails_with("same calls in the same order",
                         [&] { group.all_reduce(at::zeros({group.rank() == 1 ? 3 : 4})); }));
  EXPECT_TRUE(fails_with("same calls in the same order", [&] { group.barrier(); }));
}

TEST(RanksGroup, AMissingRankIsNamed) {
  if (world().size() != 2) GTEST_SKIP();
  const Group group = new_group(1);
  if (group.rank() == 0) {
    EXPECT_TRUE(fails_with("rank 1 did not take part", [&] { group.barrier(); }));
  } else {
    std::this_thread::sleep_for(std::chrono::seconds(3));  // a wait elsewhere would be a deadlock
  }
  world().barrier();
  // The late rank takes the message that waits for it, which a later group would otherwise get.
  if (group.rank() == 1) std::ignore = fails_with("", [&] { group.barrier(); });
}

TEST(RanksGroup, ARankThatLeavesIsNamedLongBeforeTheDeadline) {
  if (world().size() != 2) GTEST_SKIP();
  {
    const Group group = new_group(3600);
    if (group.rank() == 0) {
      EXPECT_TRUE(fails_with("rank 1 has left", [&] { group.barrier(); }));
    }
  }
  world().barrier();
  new_group().barrier("a later group, which gets no message of the old one");
}

TEST(RanksGroup, RefusesTensorsThatDoNotFit) {
  const Group group = new_group();
  EXPECT_TRUE(fails_with("contiguous", [&] { group.all_reduce(at::zeros({2, 3}).t()); }));
  EXPECT_TRUE(fails_with("chunks", [&] { group.reduce_scatter(at::zeros({2}), at::zeros({1})); }));
  EXPECT_TRUE(fails_with("no rank 9", [&] { group.broadcast(at::zeros({2}), 9); }));
}

TEST(RanksMesh, TensorRanksAreNeighbours) {
  const int tensor = world().size() % 2 == 0 ? 2 : 1;
  const Mesh mesh(world(), {.tensor = tensor}, {});
  EXPECT_EQ(mesh.tensor().rank(), world().rank() % tensor);
  EXPECT_EQ(mesh.data().rank(), world().rank() / tensor);
  EXPECT_EQ(mesh.data().size(), world().size() / tensor);
  EXPECT_EQ(mesh.pipeline().size(), 1);
  EXPECT_THROW(Mesh(world(), {.tensor = 5}, {}), Error);
}

TEST(RanksConsensus, OneRanksFailureReachesAll) {
  EXPECT_TRUE(fails_with("the disk is full", [] {
    comm::fail_together(world(), [] {
      if (world().rank() == world().size() - 1) throw Error("the disk is full");
    });
  }));
}

}  // namespace
}  // namespace deepshard::testing
