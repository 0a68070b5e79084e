#include <deepshard/config_schemas/schedule.h>
#include <deepshard/config_schemas/trainer.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

Config for_trainer(const std::string& text, config::TrainerFlags flags = {}) {
  ConfigSource source = ConfigSource::from_text(text);
  ResolveOptions options{.world_size = 1, .for_training = true};
  flags.steps = 6;
  config::apply_trainer_flags(flags, source, options);
  const Resolution resolution = resolve(source, options);
  EXPECT_TRUE(resolution.valid()) << resolution.findings.front().message;
  return resolution.config;
}

void expect_factors(const Config& config, const std::vector<double>& factors) {
  for (int64_t step = 1; const double factor : factors)
    EXPECT_NEAR(
        config::hyperparams_at(config.optimizer, config.scheduler, step++).lr / config.optimizer.lr,
        factor, 1e-7);
}

TEST(TrainerRecipe, AppliesToWhatAConfigForTheTrainerLeavesOpen) {
  for (const char* text : {"{}", R"({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}})"}) {
    const Config config = for_trainer(text, {.given = {{"optimizer.params.lr", {"--lr", "0.1"}}}});
    EXPECT_FALSE(config.decay_biases_and_norms);
    expect_factors(config, {1, 5.0 / 6, 4.0 / 6, 3.0 / 6, 2.0 / 6, 1.0 / 6});
  }
  for (const Config& config :
       {for_trainer(R"({"optimizer": {"type": "AdamW"}})"), for_trainer("{}", {.recipe = false})}) {
    EXPECT_TRUE(config.decay_biases_and_norms);
    expect_factors(config, {1, 1, 1});
  }
  EXPECT_FALSE(for_trainer(R"({"scheduler": {"type": "WarmupLR"}})").scheduler.trainer_type);
  EXPECT_TRUE(for_trainer(R"({"deepshard": {"parameter_groups": [{"match": ["*"]}]}})")
                  .decay_biases_and_norms);
  EXPECT_TRUE(for_trainer("{}", {.gradient_checkpointing = true}).activations.enabled);
}

/// The factors are those of Transformers' get_scheduler, with 2 steps of warm-up among 6.
TEST(TrainerRecipe, HasTheTrainersSchedules) {
  const auto named = [](const std::string& name) {
    return config::TrainerFlags{
        .given = {{config::kTrainerSchedule, {"--lr-scheduler", '"' + name + '"'}}},
        .warmup_ratio = 0.3};
  };
  expect_factors(for_trainer("{}", named("linear")), {0, 0.5, 1, 0.75, 0.5, 0.25});
  expect_factors(for_trainer("{}", named("cosine")), {0, 0.5, 1, 0.8535534, 0.5, 0.1464466});
  expect_factors(for_trainer(R"({"optimizer": {"type": "AdamW"}})", named("constant_with_warmup")),
                 {0, 0.5, 1, 1});
  EXPECT_TRUE(
      fails_with("--warmup-ratio has no effect", [&] { for_trainer("{}", named("constant")); }));
  EXPECT_TRUE(fails_with("the config's scheduler is", [&] {
    for_trainer(R"({"scheduler": {"type": "WarmupLR"}})", named("cosine"));
  }));
}

TEST(RanksTrainerRecipe, BiasesAndNormsCanBeSparedTheDecay) {
  torch::nn::Linear layer(4, 4);
  layer->to(test_device());
  Engine engine(
      layer,
      config_with({"optimizer.params.weight_decay=0.5", "deepshard.decay_biases_and_norms=false"}),
      quiet());
  const at::Tensor weight = layer->weight.detach().clone();
  const at::Tensor bias = layer->bias.detach().clone();
  engine.backward(engine.forward([&] { return (layer->weight.sum() + layer->bias.sum()) * 0; }));
  engine.step();
  EXPECT_TRUE(close(layer->weight, weight / 2, 1e-6));
  EXPECT_TRUE(identical(layer->bias, bias));
}

}  // namespace
}  // namespace deepshard::testing
