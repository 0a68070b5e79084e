#include <deepshard/checkpoints/export.h>
#include <deepshard/tests/engine/trainee.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>

namespace deepshard::testing {
namespace {

/// The full parameters, master weights and moments.
std::vector<at::Tensor> contents_of(const std::filesystem::path& save) {
  const checkpoints::Reader reader(save);
  std::vector<at::Tensor> all;
  for (const checkpoints::TensorRecord& record : reader.manifest().tensors) {
    all.push_back(reader.full(record, "value"));
    all.push_back(at::scalar_tensor(record.steps, at::kLong));
    for (const std::string& moment : record.moments) all.push_back(reader.full(record, moment));
  }
  return all;
}

void expect_seamless_resume(const NetMaker& make, const Settings& settings,
                            const Options& options = quiet()) {
  const SharedScratch scratch;
  const double dropout = test_device().is_cpu() ? 0.2 : 0;
  Trainee unbroken(make, settings, 0, options);
  unbroken.train(1, 5, dropout);
  unbroken.engine.save(scratch / "run");  // and trains on while that is written
  const std::vector<double> expected = unbroken.train(6, 10, dropout);
  const auto end = unbroken.save(scratch / "end");

  Trainee resumed(make, settings, 7, options);
  const Loaded loaded = resumed.engine.load(scratch / "run");
  EXPECT_EQ(loaded.step, 5);
  EXPECT_EQ(loaded.samples, 5 * resumed.engine.config().batch.global);
  EXPECT_EQ(resumed.train(6, 10, dropout), expected);
  EXPECT_TRUE(identical(resumed.weights(), unbroken.weights()));
  EXPECT_TRUE(identical(resumed.net->buffers(), unbroken.net->buffers()));
  EXPECT_TRUE(identical(contents_of(resumed.save(scratch / "run")), contents_of(end)));
}

TEST(RanksResume, EqualsTheUnbrokenRunAtEachStageAndType) {
  const Settings common =
      adamw() +
      Settings{
          "gradient_accumulation_steps=2", "gradient_clipping=0.5",
          R"(scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_max_lr": 0.01}})"};
  for_each_stage([&](const Settings& stage) {
    // The scale overflows at first, and later rises again.
    for (const char* type :
         {"bf16.enabled=false", "bf16.enabled=true",
          R"(fp16={"enabled": true, "initial_scale_power": 20, "loss_scale_window": 2})"}) {
      SCOPED_TRACE(type);
      expect_seamless_resume(make_mlp, common + stage + Settings{type});
    }
  });
}

TEST(RanksResume, KeepsOddTiedAndUnusedParametersAndEachRanksBuffers) {
  for_each_stage([&](const Settings& stage) {
    for (const auto make : {make_odd_sizes, make_tied})
      expect_seamless_resume(make, adamw() + stage);
    if (test_device().is_cpu()) expect_seamless_resume(make_stateful, adamw() + stage);
  });
  for_each_stage(
      [&](const Settings& stage) { expect_seamless_resume(make_branching, adamw() + stage); },
      true);
}

TEST(RanksResume, HoldsForEveryOptimizerForOffloadAndWithoutABuffer) {
  for (const char* optimizer :
       {R"({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}})",
        R"({"type": "Adagrad", "params": {"lr_decay": 0.1}})", R"({"type": "Lion"})",
        R"({"type": "Lamb"})"}) {
    expect_seamless_resume(make_mlp,
                           {"zero_optimization.stage=2", std::string("optimizer=") + optimizer});
  }
  const Scratch disk;
  expect_seamless_resume(
      make_mlp, adamw() + stage_three() +
                    Settings{offload_to_disk("optimizer", disk), offload_to_disk("param", disk),
                             "bf16.enabled=true"});
  expect_seamless_resume(make_mlp,
                         adamw() + stage_three() + Settings{"deepshard.save_buffer_bytes=0"});
}

TEST(RanksResume, HoldsForTheApplicationsOptimizer) {
  if (!test_device().is_cpu()) GTEST_SKIP();
  namespace optim = torch::optim;
  const std::vector<OptimizerFactory> factories{
      [](const NamedTensors& t) {
        return std::make_shared<optim::Adam>(t.values(), optim::AdamOptions(0.01).amsgrad(true));
      },
      [](const NamedTensors& t) {
        return std::make_shared<optim::RMSprop>(
            t.values(), optim::RMSpropOptions().momentum(0.5).centered(true));
      }};
  for (const OptimizerFactory& factory : factories) {
    Options options = quiet();
    options.optimizer = factory;
    for_each_stage(
        [&](const Settings& stage) { expect_seamless_resume(make_mlp, stage, options); });
  }
}

TEST(RanksResume, ReturnsEachRanksOwnState) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, {});
  const std::string text = std::string("a\0\xFF", 3) + std::to_string(world().rank());
  const at::Tensor counts = at::arange(6).view({2, 3}).t() + world().rank();
  const at::Tensor kept = counts.clone();
  trainee.engine.save(scratch / "run", {.state = {text, {{"my/counts", counts}}}});
  counts.zero_();
  const ClientState state = trainee.engine.load(scratch / "run").state;
  EXPECT_EQ(state.text, text);
  EXPECT_TRUE(identical(state.tensors.at("my/counts"), kept));
}

TEST(RanksResume, FitsAnyRanksStageAndBuckets) {
  const Settings base =
      adamw() + Settings{"train_batch_size=24", "train_micro_batch_size_per_gpu=2"};
  const SharedScratch scratch;
  int round = 0;
  for (const auto make : {make_odd_sizes, make_tied}) {
    const std::string folder = scratch / std::to_string(++round);
    Trainee first(make, base + stage_three());
    first.train(1, 3);
    const auto save = first.save(folder);
    first.train(4, 5);
    const auto expected = first.weights();
    // Rank 0 goes on alone, and the others together.
    Options options = quiet();
    options.world = world().split(world().rank() == 0 ? 0 : 1, {});
    for_each_stage([&](const Settings& stage) {
      Trainee second(make, base + stage + Settings{"zero_optimization.reduce_bucket_size=100"}, 9,
                     options);
      second.engine.load(folder);
      const auto again = second.save(scratch / fmt::format("{}-{}", ++round, world().rank() == 0));
      EXPECT_TRUE(identical(contents_of(again), contents_of(save)));
      second.train(4, 5);
      const auto weights = second.weights();
      for (size_t i = 0; i < weights.size(); ++i) EXPECT_TRUE(close(weights[i], expected[i], 1e-5));
    });
  }
}

TEST(RanksResume, AnotherPrecisionLosesNothing) {
  const SharedScratch scratch;
  Trainee first(make_mlp, adamw() + Settings{"bf16.enabled=true", "zero_optimization.stage=1"});
  first.train(1, 3);
  const auto save = first.save(scratch / "run");
  for (const char* type : {"fp16.enabled=true", "fp16.enabled=false"}) {
    std::string log;
    Trainee second(make_mlp, adamw() + stage_three() + Settings{type}, 1, quiet(&log));
    second.engine.load(save);
    EXPECT_TRUE(identical(contents_of(second.save(scratch / "run")), contents_of(save)));
    if (world().rank() == 0) {
      EXPECT_TRUE(contains(log, "bf16.enabled was true in the checkpoint"));
    }
  }
}

TEST(RanksResume, LoadedWeightsSurviveAStep) {
  const SharedScratch scratch;
  Trainee first(make_mlp, adamw() + Settings{"bf16.enabled=true"});
  first.train(1, 2);
  first.save(scratch / "run");
  for_each_stage([&](const Settings& stage) {
    Trainee second(make_mlp, stage + Settings{"bf16.enabled=true", "optimizer.params.lr=0"}, 5);
    second.train(1, 1);
    second.engine.load(scratch / "run", {.weights_only = true});
    EXPECT_EQ(second.train(2, 2).front(), 2);
    EXPECT_TRUE(identical(second.weights(), first.weights()));
  });
}

TEST(RanksResume, AnExportHoldsEveryTensorUnsharded) {
  if (!test_device().is_cpu()) GTEST_SKIP();
  for (const auto make : {make_odd_sizes, make_tied, make_stateful}) {
    const SharedScratch scratch;
    Trainee trainee(make, adamw() + stage_three());
    trainee.train(1, 2);
    const auto save = trainee.save(scratch / "run");
    const std::vector<at::Tensor> weights = trainee.weights();
    if (world().rank() != 0) continue;
    storage::write_safetensors(
        scratch / "out",
        checkpoints::export_tensors(checkpoints::Reader(save), std::nullopt, std::identity()));
    const storage::Tensors stored = storage::read_safetensors(scratch / "out");
    const auto names = trainee.net->named_parameters().keys();
    for (size_t i = 0; i < names.size(); ++i)
      EXPECT_TRUE(identical(stored.at(names[i]), weights[i])) << names[i];
    for (const auto& buffer : trainee.net->named_buffers())
      EXPECT_TRUE(identical(stored.at(buffer.key()), buffer.value()));
  }
}

TEST(RanksResume, AnEditAfterSavingStaysOutOfTheCheckpoint) {
  for_each_stage([&](const Settings& stage) {
    const SharedScratch scratch;
    Trainee trainee(make_mlp, adamw() + stage + Settings{"bf16.enabled=true"});
    const auto fill = [&](double value) {
      trainee.engine.with_whole_weights(
          [&] { trainee.net->parameters()[0].detach().fill_(value); });
    };
    trainee.train(1, 1);
    fill(0.5);
    trainee.engine.save(scratch / "run");
    fill(2);
    trainee.engine.load(scratch / "run");
    EXPECT_TRUE(trainee.weights()[0].eq(0.5).all().item<bool>());
  });
}

}  // namespace
}  // namespace deepshard::testing
