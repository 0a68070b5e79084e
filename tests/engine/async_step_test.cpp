// On an accelerator, the host queues a step while the one before is still running.
#include <deepshard/models/architecture.h>
#include <deepshard/models/presets.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/sim/sim.h>
#include <fmt/ranges.h>

namespace deepshard::testing {
namespace {

class RanksAsyncStep : public ::testing::Test {
 protected:
  void SetUp() override {
    if (test_device().is_cpu()) GTEST_SKIP();
  }

  static std::string tensor_ranks() {
    return fmt::format("tensor_parallel.autotp_size={}", world().size() % 2 == 0 ? 2 : 1);
  }
};

struct SmallGpt {
  explicit SmallGpt(const Settings& settings)
      : engine(
            [this](const Mesh& mesh) {
              at::manual_seed(1);
              model = models::Architecture(models::gpt2_json({2, 16, 2, 8, 50, 0.1}))
                          .make(mesh.tensor());
              model->to(test_device());
              return model;
            },
            config_with(adamw() + Settings{"gradient_clipping=0.5"} + settings), quiet()) {
    model->set_recompute(engine.config().activations.enabled);
  }

  /// The tokens start on the CPU.
  StepResult update(int64_t shift = 0) {
    while (true) {
      const at::Tensor tokens = (at::arange(32).view({4, 8}) * 7 + ++batches) % 40 + shift;
      engine.backward(engine.forward(&models::LanguageModel::loss, model, tokens, tokens.flip(1)));
      if (StepResult result = engine.step()) return result;
    }
  }

  int64_t batches = 0;
  std::shared_ptr<models::LanguageModel> model;
  Engine engine;
};

TEST_F(RanksAsyncStep, ASteadyStepNeverWaitsForTheDevice) {
  if (!is_simulated() || (world().size() > 1 && expected_transport(true) != "nccl")) GTEST_SKIP();
  const std::string recompute =
      R"(activation_checkpointing={"partition_activations": true, "cpu_checkpointing": true})";
  for (const Settings& variant :
       std::vector<Settings>{{},
                             {"bf16.enabled=true", "gradient_accumulation_steps=2",
                              "zero_optimization.overlap_comm=true",
                              "zero_optimization.reduce_bucket_size=500", "steps_per_print=1"},
                             {"optimizer.type=\"Lamb\"",
                              "zero_optimization.offload_param.device=cpu", tensor_ranks()},
                             {"bf16.enabled=true", recompute, tensor_ranks()},
                             {"deepshard.fp8.enabled=true", recompute, tensor_ranks()}}) {
    for_each_stage([&](const Settings& stage) {
      SCOPED_TRACE(fmt::format("{}", fmt::join(variant, " ")));
      SmallGpt run(stage + variant + Settings{"deepshard.replica_check_interval=2"});
      StepResult before;
      for (int step = 1; step <= 6; ++step) {
        sim::take_stalls();
        const StepResult result = run.update();
        if (before) {
          EXPECT_FALSE(before->skipped);
        }
        before = result;
        if (step > 3) {
          EXPECT_EQ(sim::take_stalls(), 0) << "step " << step;
        }
      }
      std::ignore = run.update()->loss;
      EXPECT_EQ(sim::take_stalls(), 1) << "reading the newest must count";
    });
  }
}

TEST_F(RanksAsyncStep, ASkipThatOnlyTheDeviceKnowsAdvancesNoCount) {
  const std::string warm_up =
      R"(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 9}})";
  for (const char* type : {"\"AdamW\"", "\"Lamb\""}) {
    for_each_stage([&](const Settings& stage) {
      const Settings settings =
          stage + adamw() + Settings{warm_up, std::string("optimizer.type=") + type};
      Trainee steady(make_mlp, settings);
      Trainee troubled(make_mlp, settings);
      std::vector<StepResult> expected;
      std::vector<StepResult> results;
      const auto update = [](Trainee& trainee, int seed, double factor) {
        trainee.engine.backward(
            trainee.engine.forward(&Net::loss, trainee.net, samples(4, seed + world().rank())) *
            factor);
        return trainee.engine.step();
      };
      const double overflow = world().rank() == world().size() - 1 ? INFINITY : 1;
      for (int step = 0; step < 4; ++step) {
        for (int i = 0; i < step % 3; ++i) results.push_back(update(troubled, step, overflow));
        results.push_back(update(troubled, step, 1));
        expected.push_back(update(steady, step, 1));
      }
      EXPECT_EQ(std::erase_if(results, [](const StepResult& result) { return result->skipped; }),
                3);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_EQ(results.at(i)->lr, expected[i]->lr);
        EXPECT_EQ(results.at(i)->loss, expected[i]->loss);
      }
      EXPECT_TRUE(identical(troubled.weights(), steady.weights()));
    });
  }
}

TEST_F(RanksAsyncStep, AFailedDeferredAssertStopsItsStepAndIsReportedAtTheNext) {
  if (world().size() % 2 != 0) GTEST_SKIP();
  for (const auto& [shift, complaint] :
       {std::pair{world().rank() == 1 ? 1 : 0, "differs between tensor-parallel ranks"},
        {20, "outside the vocabulary of 50"}}) {
    SmallGpt run({tensor_ranks()});
    for (int step = 0; step < 3; ++step) run.update();
    std::vector<at::Tensor> before;
    for (const at::Tensor& weight : run.model->parameters())
      before.push_back(weight.detach().clone());
    const StepResult result = run.update(shift);
    EXPECT_TRUE(fails_with("step 4 was not applied", [&] { *result; }));
    EXPECT_TRUE(identical(run.model->parameters(), before));
    EXPECT_TRUE(fails_with(complaint, [&] { run.update(); }));
  }
}

TEST_F(RanksAsyncStep, TheLastStepIsLoggedWhenTheEngineEnds) {
  std::string log;
  {
    Trainee trainee(make_mlp, {"steps_per_print=1"}, 0, quiet(&log));
    trainee.train(1, 2);
    EXPECT_FALSE(contains(log, "step 2:"));
  }
  if (world().rank() == 0) {
    EXPECT_TRUE(contains(log, "step 2: loss"));
  }
}

}  // namespace
}  // namespace deepshard::testing
