// Every deadline here is an hour, so only a prompt failure ends these tests.
#include <deepshard/tests/engine/trainee.h>

namespace deepshard::testing {
namespace {

class RanksFailure : public ::testing::Test {
 protected:
  void SetUp() override {
    if (world().size() == 1) GTEST_SKIP();
  }

  static Settings patient() {
    return {"deepshard.timeout_seconds=3600", "zero_optimization.stage=2"};
  }
  static bool is_odd_one() { return world().rank() == 1; }
};

TEST_F(RanksFailure, ARankWithFewerBatchesIsNamed) {
  const auto train = [] { Trainee(make_mlp, patient()).train(1, is_odd_one() ? 2 : 3); };
  if (is_odd_one()) return train();
  EXPECT_TRUE(fails_with("rank 1 has left", train));
}

TEST_F(RanksFailure, ARankThatSavesAloneIsNamed) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, patient());
  trainee.train(1, 1);
  EXPECT_TRUE(fails_with("rank 1 is at save after step 1", [&] {
    if (is_odd_one()) trainee.engine.save(scratch / "run");
    trainee.train(2, 2);
  }));
  EXPECT_FALSE(has_save(scratch / "run"));
}

TEST_F(RanksFailure, AnExceptionInForwardReachesAllRanks) {
  EXPECT_TRUE(fails_with("the sample is corrupt", [] {
    Trainee trainee(make_mlp, patient());
    trainee.train(1, 1);
    if (is_odd_one()) trainee.engine.forward([] { throw Error("the sample is corrupt"); });
    trainee.train(2, 2);
  }));
}

TEST_F(RanksFailure, AnExceptionInBackwardReachesAllRanks) {
  Trainee trainee(make_mlp, patient());
  EXPECT_TRUE(fails_with("the hook has failed", [&] {
    const at::Tensor loss = trainee.engine.forward(&Net::loss, trainee.net, samples(4, 1)) * 1;
    if (is_odd_one())
      loss.register_hook([](const at::Tensor&) { throw Error("the hook has failed"); });
    trainee.engine.backward(loss);
    trainee.engine.step();
  }));
  world().barrier("the engines live until all have heard");
}

TEST_F(RanksFailure, AnExtraCallAtStageThreeEndsOrIsNamed) {
  Trainee trainee(make_mlp, patient() + stage_three());
  const auto train = [&] {
    if (is_odd_one()) {
      const at::NoGradGuard no_grad;
      trainee.engine.forward(&Net::loss, trainee.net, samples(4, 1));
    }
    trainee.train(1, 1);
  };
  if (!gathers_in_lockstep()) return train();
  EXPECT_TRUE(fails_with("rank 1", train));
}

TEST_F(RanksFailure, AnotherModelOrConfigIsQuoted) {
  EXPECT_TRUE(fails_with("on rank 1: the model has",
                         [] { Trainee(is_odd_one() ? make_tied : make_mlp, patient()); }));
  EXPECT_TRUE(fails_with("gradient_clipping = 2.0", [] {
    Trainee(make_mlp,
            patient() + Settings{is_odd_one() ? "gradient_clipping=2" : "gradient_clipping=1"});
  }));
}

TEST_F(RanksFailure, WaitsInDifferentGroupsAreFound) {
  const Group first = new_group(3600);
  const Group second = new_group(3600);
  std::string message;
  try {
    is_odd_one() ? first.barrier("evaluation") : second.barrier("training");
  } catch (const comm::GroupError& fault) {
    message = fault.what();
    for (const Group* group : {&first, &second}) group->abort(message);
  }
  for (const char* part : {"wait for each other", "evaluation", "training"})
    EXPECT_TRUE(contains(message, part));
  world().barrier();
}

TEST_F(RanksFailure, AFailureReachesEveryGroupThatWasSplitFromTheMesh) {
  const Settings split{fmt::format("tensor_parallel.autotp_size={}", world().size()),
                       "activation_checkpointing.partition_activations=true"};
  for (const bool in_own_group : {false, true}) {
    Trainee trainee(make_mlp, patient() + split + Settings{"deepshard.timeout_seconds=20"});
    const Group own = trainee.engine.mesh().tensor().split(0, {.timeout_seconds = 20});
    EXPECT_TRUE(fails_with("the hook has failed", [&] {
      const at::Tensor loss =
          trainee.engine.forward(
              [&](const at::Tensor& x) { return checkpoint(&Net::loss, trainee.net, x); },
              samples(4, 1)) *
          1;
      loss.register_hook([&](const at::Tensor&) {
        if (is_odd_one()) throw Error("the hook has failed");
        if (in_own_group) own.barrier();
      });
      trainee.engine.backward(loss);
      trainee.engine.step();
    }));
    world().barrier("the engines live until all have heard");
  }
}

}  // namespace
}  // namespace deepshard::testing
