// In a steady step on GPUs, the ranks compare a digest of their calls rather than each call.
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/decoder_run.h>
#include <deepshard/tests/support/host_mpi.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

/// Counts the rounds and the messages that pass through a launcher's channel.
class CountingChannel final : public comm::Bootstrap {
 public:
  static inline std::atomic<int64_t> exchanges = 0;

  explicit CountingChannel(std::unique_ptr<Bootstrap> inner)
      : Bootstrap(inner->rank(), inner->size(), inner->timeout()), inner_(std::move(inner)) {}

  std::span<const std::byte* const> exchange(const comm::Round& round) override {
    ++exchanges;
    return inner_->exchange(round);
  }
  void batch_send_recv(std::span<const comm::P2POp> sends, std::span<const comm::P2POp> receives,
                       std::shared_ptr<const void> memory) override {
    ++exchanges;
    inner_->batch_send_recv(sends, receives, std::move(memory));
  }
  std::unique_ptr<Bootstrap> split(int color, comm::Seconds timeout) override {
    return std::make_unique<CountingChannel>(inner_->split(color, timeout));
  }
  std::string_view name() const override { return inner_->name(); }
  bool supports_async() const override { return inner_->supports_async(); }
  void announce_leaving() override { inner_->announce_leaving(); }
  bool has_left(int peer) override { return inner_->has_left(peer); }
  void post(int peer, std::string message) override { inner_->post(peer, std::move(message)); }
  std::optional<std::string> collect() override { return inner_->collect(); }

 private:
  std::unique_ptr<Bootstrap> inner_;
};

struct CountingRendezvous final : comm::Rendezvous {
  std::unique_ptr<comm::Bootstrap> connect(comm::Seconds timeout) override {
    return std::make_unique<CountingChannel>(
        comm::MpiRendezvous(lent_communicator()).connect(timeout));
  }
  bool covers_launch() const override { return false; }
};

/// Each call of `loss` uses one of three experts, of which the first two have the same size.
struct Experts : Net {
  Experts() {
    for (const int64_t width : {8, 8, 32})
      register_parameter(std::to_string(parameters().size()), at::randn({kFeatures, width}));
  }

  at::Tensor loss(const at::Tensor& x) override {
    return x.mm(parameters()[expert]).square().mean();
  }

  size_t expert = 0;
};

class RanksCallLog : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!is_simulated() || expected_transport(true) != "nccl") GTEST_SKIP();
  }

  void TearDown() override {
    sim::take_faults();  // the stand-in for NCCL reports the calls that differ
    world().barrier();
  }

  static bool is_odd_one() { return world().rank() == 1; }

  /// Returns an engine in its steady state, whose deadline is far beyond the test's.
  static std::unique_ptr<Trainee> steady() {
    auto trainee = std::make_unique<Trainee>(
        [] { return std::make_shared<Experts>(); },
        stage_three() + Settings{"deepshard.timeout_seconds=7200", "optimizer.params.lr=0.01",
                                 "zero_optimization.stage3_prefetch_bucket_size=0"});
    trainee->train(1, 3);
    return trainee;
  }

  /// Runs a forward pass that also sums `summed` numbers over the ranks, unless that is 0.
  static at::Tensor forward_and_sum(Trainee& trainee, int64_t summed) {
    return trainee.engine.forward(
        [&](const at::Tensor& x) {
          if (summed > 0)
            trainee.engine.mesh().data().all_reduce(x.new_ones({summed}), {"the mean"});
          return trainee.net->loss(x);
        },
        samples(4, 1));
  }

  static std::unique_ptr<Trainee> steady_with_sums() {
    auto trainee = std::make_unique<Trainee>(
        make_mlp, Settings{"zero_optimization.stage=1", "deepshard.timeout_seconds=7200"});
    for (int64_t summed = 1; summed <= 4; ++summed) {
      trainee->engine.backward(forward_and_sum(*trainee, summed));
      trainee->engine.step();
    }
    return trainee;
  }

  static void choose(Trainee& trainee, size_t expert) {
    dynamic_cast<Experts&>(*trainee.net).expert = expert;
  }

  static at::Tensor forward(Trainee& trainee) {
    return trainee.engine.forward(&Net::loss, trainee.net, samples(4, 1));
  }
};

TEST_F(RanksCallLog, ASteadyStepsHostExchangesDoNotGrowWithItsCollectives) {
  // Ranks on one host would compare their calls through shared memory, which is not counted.
  const std::string host = comm::host_name();
  setenv("DEEPSHARD_HOST", std::to_string(world().rank()).c_str(), 1);
  CountingRendezvous rendezvous;
  const Options options{.world = Group::connect(rendezvous), .log = [](const std::string&) {}};
  const auto exchanges = [&](int layers, const Settings& settings) {
    DecoderRun run(llama_with({{"num_hidden_layers", layers}, {"hidden_size", 32}}), settings,
                   options);
    std::vector<int64_t> by_step;
    for (int i = 0; i < 4; ++i) {
      CountingChannel::exchanges = 0;
      run.step();
      by_step.push_back(CountingChannel::exchanges);
    }
    return by_step;
  };
  std::vector<Settings> layouts{stage_three()};
  if (world().size() % 2 == 0)
    layouts.push_back(stage_three() + Settings{"tensor_parallel.autotp_size=2"});
  if (world().size() == 4)
    layouts.push_back(stage_three() + Settings{"zero_optimization.zero_hpz_partition_size=2"});
  for (const Settings& layout : layouts) {
    const std::vector<int64_t> few = exchanges(1, layout);
    const std::vector<int64_t> many =
        exchanges(4, layout + Settings{"gradient_accumulation_steps=2"});
    EXPECT_GT(many[1], few[1] + 10);
    EXPECT_EQ(many[3], few[3]);
    EXPECT_LE(many[3], 8);
  }
  setenv("DEEPSHARD_HOST", host.c_str(), 1);
}

TEST_F(RanksCallLog, CallsOfTheSameSizeGiveNoResultAndAreNeverSaved) {
  const SharedScratch scratch;
  const auto trainee = steady();
  choose(*trainee, is_odd_one() ? 1 : 0);
  EXPECT_TRUE(fails_with("at gathering parameter 1", [&] { forward(*trainee).item<double>(); }));
  EXPECT_TRUE(fails_with("leaf_module", [&] { trainee->save(scratch / "run"); }));
  EXPECT_FALSE(has_save(scratch / "run"));
}

TEST_F(RanksCallLog, AllRanksMayDepartFromThePreviousStepTogether) {
  const auto trainee = steady();
  for (const size_t expert : {1, 1, 2, 0, 0}) {
    choose(*trainee, expert);
    at::Tensor expected;
    trainee->engine.with_whole_weights([&] {
      const at::NoGradGuard no_grad;
      expected = samples(4, 1).cpu().mm(trainee->net->parameters()[expert].cpu()).square().mean();
    });
    const at::Tensor loss = forward(*trainee);
    EXPECT_TRUE(close(loss.detach(), expected, 1e-5));
    trainee->engine.backward(loss);
    trainee->engine.step();
  }
  EXPECT_TRUE(sim::take_faults().empty());
}

TEST_F(RanksCallLog, SizesThatDifferLeaveTheParametersAsTheyWere) {
  const auto trainee = steady_with_sums();
  const std::vector<at::Tensor> before = trainee->weights();
  trainee->engine.backward(forward_and_sum(*trainee, is_odd_one() ? 24 : 12));
  EXPECT_TRUE(
      fails_with("rank 1 is at the mean (an all-reduce of 24", [&] { trainee->engine.step(); }));
  EXPECT_TRUE(identical(trainee->net->parameters(), before));
}

TEST_F(RanksCallLog, AHostThatWaitsForAHungGpuIsFreedAndToldWhy) {
  const auto trainee = steady_with_sums();
  EXPECT_TRUE(fails_with("rank 1 is at the mean (an all-reduce of 24", [&] {
    const at::Tensor loss = forward_and_sum(*trainee, is_odd_one() ? 24 : 12);
    loss.item<double>();
    trainee->engine.backward(loss);
  }));
}

TEST_F(RanksCallLog, ALaterCallIsNotPairedWithASkippedOne) {
  const auto trainee = steady_with_sums();
  if (!is_odd_one()) sim::arrange(sim::Mishap::missing_peer);
  forward_and_sum(*trainee, is_odd_one() ? 0 : 4);
  EXPECT_TRUE(fails_with("of the step", [&] {
    trainee->engine.mesh().data().all_reduce(at::ones({4}, test_device()), {"the accuracy"});
  }));
}

TEST_F(RanksCallLog, AnExtraPassIsNamedWhileTheOthersWaitOnTheHost) {
  const auto trainee = steady();
  EXPECT_TRUE(fails_with("rank 1 waits for rank", [&] {
    if (is_odd_one()) forward(*trainee).item<double>();
    trainee->engine.mesh().world().barrier("the end of the epoch");
  }));
}

TEST_F(RanksCallLog, ASkippedCallIsNamedThoughOnlyOneRankWaitsForItsGpu) {
  if (world().size() < 3) GTEST_SKIP();
  const auto trainee = steady_with_sums();
  const Mesh& mesh = trainee->engine.mesh();
  const int last = world().size() - 1;
  EXPECT_TRUE(fails_with(fmt::format("waits for rank {} at the mean", last), [&] {
    if (world().rank() != last) sim::arrange(sim::Mishap::missing_peer);
    const at::Tensor loss = forward_and_sum(*trainee, world().rank() != last ? 4 : 0);
    if (world().rank() == 0) loss.item<double>();
    mesh.world().barrier("the end of the epoch");
  }));
}

TEST_F(RanksCallLog, RanksThatRunDifferentEnginesAreNamed) {
  const std::array trainees{steady(), steady()};
  EXPECT_TRUE(fails_with("the ranks wait for each other",
                         [&] { forward(*trainees[is_odd_one() ? 1 : 0]).item<double>(); }));
}

TEST_F(RanksCallLog, ARankThatRunsOutOfBatchesIsNamed) {
  auto trainee = steady();
  if (is_odd_one()) return trainee.reset();
  EXPECT_TRUE(fails_with("rank 1 has left", [&] { trainee->train(4, 4); }));
}

TEST_F(RanksCallLog, ARankThatSavesAloneIsNamed) {
  const SharedScratch scratch;
  const auto trainee = steady();
  EXPECT_TRUE(fails_with("at save after step 3", [&] {
    if (is_odd_one()) trainee->engine.save(scratch / "run");
    trainee->train(4, 4);
  }));
  EXPECT_FALSE(has_save(scratch / "run"));
}

TEST_F(RanksCallLog, ASlowRankIsNoFault) {
  const std::array trainees{steady(), steady()};
  if (is_odd_one()) std::this_thread::sleep_for(std::chrono::seconds(4));
  for (const auto& trainee : trainees) trainee->train(4, 5);
  EXPECT_TRUE(sim::take_faults().empty());
}

TEST_F(RanksCallLog, APassWithoutGradientsIsStillComparedCallByCall) {
  const auto trainee = steady();
  choose(*trainee, is_odd_one() ? 1 : 0);
  const at::NoGradGuard no_grad;
  EXPECT_TRUE(fails_with("rank 1 is at gathering parameter 1", [&] { forward(*trainee); }));
}

}  // namespace
}  // namespace deepshard::testing
