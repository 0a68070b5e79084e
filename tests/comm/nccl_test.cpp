#include <ATen/ATen.h>
#include <deepshard/device/streams.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/sim/backend.h>

namespace deepshard::testing {
namespace {

class RanksNccl : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!is_simulated() || expected_transport(true) != "nccl") GTEST_SKIP();
  }

  static at::Tensor some_ones() { return at::ones({int64_t{4} * world().size()}, test_device()); }
};

TEST_F(RanksNccl, TheHostNeverWaitsForACollective) {
  const Group group = new_group();
  const at::Tensor values = some_ones();
  sim::take_stalls();
  group.all_reduce(values);
  group.reduce_scatter(values.narrow(0, int64_t{4} * group.rank(), 4), values, {}, {"test", true})
      .wait();
  group.all_gather(values, {"test", true}).wait();
  group.broadcast(values, 1);
  EXPECT_EQ(sim::take_stalls(), 0);
  EXPECT_TRUE(identical(values, some_ones() * group.size() * group.size()));
}

TEST_F(RanksNccl, WorkThatNobodyWaitsForKeepsItsMemory) {
  const Group group = new_group();
  for (int i = 0; i < 3; ++i) group.all_reduce(some_ones(), {"test", true});
  const at::Tensor values = some_ones();
  group.all_reduce(values);
  EXPECT_TRUE(identical(values, some_ones() * group.size()));
}

TEST_F(RanksNccl, BackgroundCallsOfTwoGroupsKeepTheirOrder) {
  const std::array groups{new_group(), new_group()};
  std::vector<std::pair<at::Tensor, Work>> calls;
  for (int i = 0; i < 20; ++i) {
    const at::Tensor values = some_ones() * i;
    calls.emplace_back(values, groups[i % 3 % 2].all_reduce(values, {"test", i % 5 != 4}));
  }
  for (int i = 20; i-- > 0;) {
    calls[i].second.wait();
    EXPECT_TRUE(identical(calls[i].first, some_ones() * i * world().size()));
  }
}

/// Returns the NCCL launches that `work` makes.
std::vector<sim::Launch> nccl_launches_of(const std::function<void()>& work) {
  sim::Timeline::instance().start_recording();
  work();
  std::vector<sim::Launch> launches = sim::Timeline::instance().stop_recording();
  std::erase_if(launches, [](const sim::Launch& each) { return !each.what.starts_with("NCCL"); });
  return launches;
}

TEST_F(RanksNccl, SumsAreNcclsOwnUnlessTheGroupIsDeterministic) {
  for (const bool deterministic : {false, true}) {
    const Group group = world().split(0, {.deterministic = deterministic});
    const at::Tensor values = some_ones();
    const auto launches = nccl_launches_of([&] {
      group.reduce_scatter(values.new_empty({4}), values);
      group.all_reduce(values);
    });
    ASSERT_EQ(launches.size(), 2);
    EXPECT_TRUE(contains(launches[0].what, deterministic ? "send" : "reduce-scatter"));
    EXPECT_TRUE(contains(launches[1].what, deterministic ? "all-gather" : "all-reduce"));
  }
}

TEST_F(RanksNccl, EachGroupAndDirectionHasAStreamIfNcclOrdersItsLaunches) {
  for (const bool ordered : {false, true}) {
    sim::set_implicit_launch_order(ordered);
    const std::array groups{new_group(), new_group()};
    const auto launches = nccl_launches_of([&] {
      const std::array works{
          groups[0].all_gather(some_ones(), {.background = true}),
          groups[0].all_gather(some_ones(), {.background = true, .second_stream = true}),
          groups[1].all_gather(some_ones(), {.background = true})};
      for (const Work& work : works) work.wait();
    });
    ASSERT_EQ(launches.size(), 3);
    for (size_t i = 0; i < 3; ++i) EXPECT_EQ(launches[i].overlaps(launches[(i + 1) % 3]), ordered);
  }
}

TEST_F(RanksNccl, AnotherOrderAcrossGroupsFailsBeforeAnyLaunch) {
  const std::array groups{new_group(3600), new_group(3600)};
  const size_t first = world().rank() == 1 ? 1 : 0;
  std::string message;
  try {
    const Work work = groups[first].all_reduce(some_ones(), {"test", true});
    groups[1 - first].all_reduce(some_ones(), {"test"});
    work.wait();
  } catch (const Error& fault) {
    message = fault.what();
    for (const Group& group : groups) group.abort(message);
  }
  EXPECT_TRUE(contains(message, "wait for each other"));
  world().barrier();
}

TEST_F(RanksNccl, AnAsynchronousErrorFreesTheHostAndReachesAllRanks) {
  const Group group = new_group(3600);
  const Group other = new_group(3600);
  const at::Tensor values = some_ones();
  other.all_reduce(values);
  world().barrier();
  const bool hit = group.rank() == 1;
  if (hit) sim::arrange(sim::Mishap::network_error);
  group.all_reduce(values);
  EXPECT_EQ(values.isnan().any().item<bool>(), hit);  // it returns only after the abort
  if (hit) {
    EXPECT_TRUE(fails_with("NCCL failed: a remote process", [&] { other.check(); }));
  }
  for (const Group& each : {group, other})
    EXPECT_TRUE(fails_with("NCCL failed: a remote process", [&] { each.barrier(); }));
  world().barrier();
}

TEST_F(RanksNccl, ABrokenConnectionDoesNotHideAnotherRanksReason) {
  const Group group = new_group(3600);
  const at::Tensor values = some_ones();
  group.all_reduce(values);
  world().barrier();
  if (group.rank() == 1) sim::arrange(sim::Mishap::network_error);
  group.all_reduce(values);
  device::synchronize(test_device());
  if (group.rank() == 0) group.abort("the first fault");
  EXPECT_TRUE(fails_with("the first fault", [&] { group.barrier(); }));
  world().barrier();
}

TEST_F(RanksNccl, WorkThatNeverEndsIsAbortedAtTheDeadline) {
  const Group group = new_group(2);
  const at::Tensor values = some_ones();
  world().barrier();
  sim::arrange(sim::Mishap::silence);
  group.all_reduce(values);
  device::synchronize(test_device());
  EXPECT_TRUE(fails_with("NCCL did not finish within 2 s", [&] { group.check(); }));
  EXPECT_TRUE(fails_with("NCCL did not finish", [&] { group.barrier(); }));
}

TEST_F(RanksNccl, NoStatisticAndNoCheckpointComesFromAbortedWork) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, {"zero_optimization.stage=2"});
  trainee.train(1, 1);
  trainee.engine.backward(trainee.engine.forward(&Net::loss, trainee.net, samples(4, 1)));
  sim::arrange(sim::Mishap::network_error);
  EXPECT_TRUE(fails_with("NCCL failed", [&] { std::ignore = trainee.engine.step()->loss; }));
  EXPECT_TRUE(fails_with("NCCL failed", [&] { trainee.save(scratch / "run"); }));
  EXPECT_FALSE(has_save(scratch / "run"));
  world().barrier();
}

TEST_F(RanksNccl, TheStandInReportsBreachesOfTheRules) {
  using Result = device::Nccl::Result;
  device::Nccl& nccl = sim::nccl_double();
  const int me = world().rank();
  const int ranks = world().size();
  const c10::Stream stream(c10::Stream::DEFAULT, test_device());
  const c10::Stream other(c10::Stream::UNSAFE, test_device(), 1);
  const at::Tensor values = some_ones();
  void* const data = values.data_ptr();
  device::Nccl::Comm comm = nullptr;
  const auto settle = [&] {
    Result state = Result::in_progress;
    while (state == Result::in_progress) nccl.get_async_error(comm, state);
  };
  const auto reports = [&](std::string_view rule, const std::function<void()>& misuse) {
    device::Nccl::Id id{};
    nccl.get_unique_id(id);
    world().broadcast(at::from_blob(id.data(), {std::ssize(id)}, at::kByte), 0);
    nccl.init_rank(comm, ranks, id, me);
    settle();
    misuse();
    world().barrier();
    nccl.abort(comm);
    device::synchronize(test_device());
    const std::vector<std::string> faults = sim::take_faults();
    return contains(faults.empty() ? "" : faults.front(), rule);
  };
  EXPECT_TRUE(reports("in progress", [&] {
    for (int i = 0; i < 2; ++i) nccl.broadcast(data, 4, 0, comm, stream);
  }));
  EXPECT_TRUE(reports("do not match", [&] {
    nccl.broadcast(data, me == 0 ? 4 : 8, 0, comm, stream);
    settle();
  }));
  EXPECT_TRUE(reports("do not match", [&] {  // two sends wait for each other
    nccl.send(data, 4, (me ^ 1) < ranks ? me ^ 1 : me, comm, stream);
    settle();
  }));
  EXPECT_TRUE(
      reports("offset", [&] { nccl.all_gather(values[1].data_ptr(), data, 8, comm, stream); }));
  EXPECT_TRUE(reports("offset", [&] {
    nccl.reduce_scatter(data, values[1].data_ptr(), 2, device::Nccl::Type::fp32, comm, stream);
  }));
  sim::set_implicit_launch_order(false);
  EXPECT_TRUE(reports("races", [&] {
    for (const c10::Stream each : {stream, other}) {
      nccl.broadcast(data, 0, 0, comm, each);
      settle();
    }
  }));
  sim::set_implicit_launch_order(true);
  EXPECT_TRUE(reports("finalize has not", [&] { nccl.destroy(comm); }));
}

TEST_F(RanksNccl, ARankThatLeavesEarlyIsNamedAndDoesNotBlockInDestroy) {
  std::optional<Group> group = world().split(0, {.timeout_seconds = 60});
  group->all_reduce(some_ones());
  if (world().rank() != 1) {
    EXPECT_TRUE(fails_with("rank 1 has left", [&] { group->barrier(); }));
  }
  // The others keep theirs until that rank is done with its own.
  if (world().rank() == 1) group.reset();
  world().barrier();
}

}  // namespace
}  // namespace deepshard::testing
