#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>

#include <random>
#include <thread>

namespace deepshard::testing {
namespace {

using at::Tensor;

/// Where the order of a sum is NCCL's own, they are small integers, whose sums are exact in any.
Tensor values_of(int rank, int64_t size, at::ScalarType type) {
  const Tensor drawn = at::randn({size}, at::detail::createCPUGenerator(rank + 1));
  return (sums_in_rank_order() ? drawn * 100 : (drawn * 8).round()).to(type);
}

Tensor own_values(const Group& group, int64_t size, at::ScalarType type) {
  return values_of(group.rank(), size, type).to(test_device());
}

/// In the order of the ranks, each host's first, and in fp32 if the type is narrower.
Tensor ordered_sum(int ranks, int64_t size, at::ScalarType type) {
  const at::ScalarType wide = c10::elementSize(type) == 2 ? at::kFloat : type;
  const bool by_host = expected_transport(true) == "hierarchical";
  const Tensor sums = at::zeros({ranks, size}, wide);
  for (int rank = 0; rank < ranks; ++rank)
    sums[by_host ? rank_hosts()[rank] : 0] += values_of(rank, size, type).to(wide);
  for (int host = 1; host < ranks; ++host) sums[0] += sums[host];
  return sums[0].to(type);
}

TEST(RanksGroup, CollectivesAreExactForEveryTypeAndLength) {
  const Group group = new_group();
  const int me = group.rank();
  const int ranks = group.size();
  for (const auto type : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong}) {
    for (const int64_t chunk : {0, 1, 7, 65'536, 270'001}) {
      SCOPED_TRACE(std::string(c10::toString(type)) + std::to_string(chunk));
      const CollectiveOptions call{"test", chunk % 2 == 1};
      const int64_t size = chunk * ranks;
      const Tensor sum = ordered_sum(ranks, size, type);
      const Tensor mine = own_values(group, size, type);

      const Tensor out = mine.new_zeros({chunk});
      const Tensor squares = at::ones({}, mine.options().dtype(at::kDouble));
      group.reduce_scatter(out, mine, {.squares = squares}, call).wait();
      EXPECT_TRUE(identical(out, sum.narrow(0, me * chunk, chunk)));
      EXPECT_TRUE(close(squares, out.to(at::kDouble).square().sum(), 1e-12));

      const Tensor whole = mine.new_zeros({size});
      whole.narrow(0, me * chunk, chunk).copy_(out);
      group.all_gather(whole, call).wait();
      EXPECT_TRUE(identical(whole, sum));

      // The length is no multiple of the ranks.
      const Tensor reduced = mine.slice(0, 1).clone();
      group.all_reduce(reduced, call).wait();
      EXPECT_TRUE(identical(reduced, sum.slice(0, 1)));

      const Tensor received = mine.new_zeros({size});
      group.send_receive(mine, (me + 1) % ranks, received, (me + ranks - 1) % ranks, call).wait();
      EXPECT_TRUE(identical(received, values_of((me + ranks - 1) % ranks, size, type)));

      group.broadcast(mine, ranks - 1, call).wait();
      EXPECT_TRUE(identical(mine, values_of(ranks - 1, size, type)));
    }
  }
  EXPECT_EQ(group.transport(test_device()), expected_transport(true));
}

TEST(RanksGroup, AnAllToAllCarriesPartsOfAnySize) {
  const Group group = new_group();
  const int ranks = group.size();
  std::mt19937 draw(1);
  for (const auto type : {at::kFloat, at::kBFloat16, at::kLong}) {
    for (const int64_t unit : {0, 1, 90'001}) {
      std::vector<int64_t> sizes(static_cast<size_t>(ranks) * ranks);
      for (int64_t& size : sizes) size = static_cast<int64_t>(draw() % 4) * unit;
      const auto part = [&](int from, int to) {
        return values_of(from * ranks + to, sizes[from * ranks + to], type);
      };
      std::vector<Tensor> sent;
      std::vector<Tensor> expected;
      for (int other = 0; other < ranks; ++other) {
        sent.push_back(part(group.rank(), other));
        expected.push_back(part(other, group.rank()));
      }
      const Tensor received = at::zeros_like(at::cat(expected)).to(test_device());
      group.all_to_all(received, at::cat(sent).to(test_device()), sizes, {"test", unit == 1})
          .wait();
      EXPECT_TRUE(identical(received, at::cat(expected))) << type << " " << unit;
    }
  }
}

TEST(RanksGroup, AReductionAccumulatesAndTravelsInAnotherType) {
  if (world().size() == 1) GTEST_SKIP();
  const Group group = new_group();
  const int64_t chunk = 1000;
  const Tensor out = at::full({chunk}, 3.0, test_device());
  Tensor expected = at::full({chunk}, 3.0);
  for (int rank = 0; rank < group.size(); ++rank) {
    expected +=
        values_of(rank, chunk * group.size(), at::kBFloat16).narrow(0, group.rank() * chunk, chunk);
  }
  group.reduce_scatter(out, own_values(group, chunk * group.size(), at::kFloat),
                       {true, at::kBFloat16});
  EXPECT_TRUE(close(out, expected, 1e-6));
}

TEST(RanksGroup, SixteenBitValuesAreSummedInFp32WhereThatIsAsked) {
  const Group group = new_group();
  // In bf16, adding 1 to 256 changes nothing.
  const Tensor mine = at::full({group.size()}, group.rank() == 0 ? 256 : 1,
                               at::device(test_device()).dtype(at::kBFloat16));
  const Tensor sum = at::zeros({1}, test_device());
  group.reduce_scatter(sum, mine, {.comm_dtype = at::kFloat});
  EXPECT_EQ(sum.item<double>(), 255 + group.size());
}

TEST(RanksGroup, CoalescedAndChainedCallsEqualSingleOnes) {
  const std::array groups{new_group(), new_group()};
  const int ranks = world().size();
  std::vector<ReduceScatter> parts;
  std::vector<Tensor> fulls;
  for (const auto& [chunk, type] : {std::pair{5, at::kFloat}, {0, at::kFloat}, {9001, at::kHalf}}) {
    const Tensor& full = fulls.emplace_back(own_values(groups[0], int64_t{chunk} * ranks, type));
    parts.push_back({full.narrow(0, int64_t{chunk} * world().rank(), chunk), full});
  }
  const Work summing = groups[0].reduce_scatter_coalesced(parts, {"test", true});
  groups[1].all_gather_coalesced(fulls, {.background = true, .after = summing}).wait();
  summing.wait();
  for (const Tensor& full : fulls)
    EXPECT_TRUE(identical(full, ordered_sum(ranks, full.numel(), full.scalar_type())));
}

TEST(RanksGroup, AmongManyRanksTheOneThatIsMissingIsNamed) {
  if (world().size() < 5) GTEST_SKIP();
  const Group group = new_group(2);
  if (group.rank() == 3) {
    std::this_thread::sleep_for(std::chrono::seconds(4));
  } else {
    EXPECT_TRUE(fails_with("rank 3 did not take part", [&] { group.barrier(); }));
  }
  world().barrier();
  if (group.rank() == 3) std::ignore = fails_with("", [&] { group.barrier(); });
}

TEST(RanksGroup, SubGroupsAndOneWayMessagesInterleave) {
  const Group all = new_group();
  const Group half = all.split(all.rank() % 2, {});
  const Tensor mine = at::full({5}, all.rank() + 1.0, test_device());
  const Tensor total = mine.clone();
  const Work summing = half.all_reduce(total, {"test", true});
  const int last = all.size() - 1;
  const Tensor received = mine.new_zeros({all.rank() == 0 ? 5 : 0});
  all.send_receive(all.rank() == last ? mine : Tensor(), 0, received, last);
  summing.wait();
  double expected = 0;
  for (int rank = all.rank() % 2; rank < all.size(); rank += 2) expected += rank + 1;
  EXPECT_TRUE(identical(total, at::full({5}, expected)));
  EXPECT_TRUE(identical(received, at::full(received.sizes(), last + 1.0)));
}

TEST(RanksGroup, ASendWithoutAMatchingReceiveFailsOnAllRanks) {
  const Group group = new_group();
  const Tensor values = at::zeros({4}, test_device());
  EXPECT_TRUE(fails_with("sends 4 Float to rank 0, but rank 0 expects 3 Float from", [&] {
    const int last = group.size() - 1;
    group.send_receive(group.rank() == last ? values : Tensor(), 0,
                       values.new_zeros({group.rank() == 0 ? 3 : 0}), last);
  }));
}

TEST(RanksGroup, CarriesMoreThanTwoToTheThirtyOneElements) {
  if (world().size() != 2 || is_simulated()) GTEST_SKIP() << "each rank needs 2 GiB";
  const Group group = new_group();
  const int64_t half = (int64_t{1} << 30) + 3;
  const Tensor whole =
      at::full({2 * half}, group.rank() + 1, at::device(test_device()).dtype(at::kByte));
  const auto holds = [&](int64_t begin, int value) {
    const auto [lowest, highest] = whole.narrow(0, begin, half).aminmax();
    return lowest.item<int>() == value && highest.item<int>() == value;
  };
  group.all_gather(whole);
  EXPECT_TRUE(holds(0, 1) && holds(half, 2));
  whole.mul_(group.rank() + 3);
  group.broadcast(whole, 1);
  EXPECT_TRUE(holds(0, 4) && holds(half, 8));
  whole.add_(group.rank());
  group.send_receive(group.rank() == 1 ? whole : Tensor(), 0, group.rank() == 0 ? whole : Tensor(),
                     1);
  EXPECT_TRUE(holds(0, 5) && holds(half, 9));
}

TEST(RanksGroup, BackgroundWorkProgressesWithoutAnyCall) {
  if (world().size() == 1) GTEST_SKIP();
  const Group group = new_group();
  const Tensor values = at::full({1 << 21}, 1.0, test_device());
  // Rank 0 must return from the call before the others have even made theirs.
  if (group.rank() != 0) world().barrier();
  const Work work = group.all_reduce(values, {"test", true});
  if (group.rank() == 0) {
    EXPECT_FALSE(work.done());
    world().barrier();
  }
  while (!work.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  work.wait();
  EXPECT_TRUE(close(values, at::full({1 << 21}, group.size()), 0));
}

TEST(RanksGroup, DifferentCallsFailOnAllRanks) {
  if (world().size() == 1) GTEST_SKIP();
  const Group group = new_group();
  EXPECT_TRUE(fails_with("same calls in the same order", [&] {
    group.all_reduce(at::zeros({group.rank() == 1 ? 3 : 4}, test_device()));
  }));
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

TEST(RanksLocalRank, FollowsTheHostsNamesUnderAnUnknownLauncher) {
  constexpr const char* kVariable = "OMPI_COMM_WORLD_LOCAL_RANK";
  const char* const set = std::getenv(kVariable);
  const std::string usual = set != nullptr ? set : "";
  unsetenv(kVariable);
  const std::vector<int64_t>& hosts = rank_hosts();
  EXPECT_EQ(comm::local_rank(world()),
            std::count(hosts.begin(), hosts.begin() + world().rank(), hosts[world().rank()]));
  for (const char* variable : {"PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"}) {
    setenv(variable, "5", 1);
    EXPECT_EQ(comm::local_rank(world()), 5);
    unsetenv(variable);
  }
  if (set != nullptr) setenv(kVariable, usual.c_str(), 1);
}

}  // namespace
}  // namespace deepshard::testing
