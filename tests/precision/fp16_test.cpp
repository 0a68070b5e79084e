#include <ATen/autocast_mode.h>
#include <deepshard/precision/loss_scaler.h>
#include <deepshard/tests/precision/probe.h>

namespace deepshard::testing {
namespace {

/// The scale before each step; 'x' is an overflow. 0 stands for the fatal one.
std::vector<double> scales(const LossScaleConfig& config, std::string_view updates) {
  precision::LossScaler scaler(config);
  std::vector<double> seen;
  for (const char update : updates) {
    seen.push_back(scaler.scale());
    if (!scaler.update(update == 'x')) seen.push_back(0);
  }
  return seen;
}

TEST(LossScaler, FollowsWindowHysteresisAndFloor) {
  using Scales = std::vector<double>;
  const LossScaleConfig config{.initial_power = 3, .window = 2, .hysteresis = 2, .minimum = 2};
  EXPECT_EQ(scales(config, "......"), (Scales{8, 8, 8, 16, 16, 32}));
  EXPECT_EQ(scales(config, "x.x.xx"), (Scales{8, 8, 8, 4, 4, 2, 0}));
  EXPECT_EQ(scales(config, "xx...xx."), (Scales{8, 8, 4, 4, 4, 8, 8, 4}));
  LossScaleConfig forgiving = config;
  forgiving.consecutive_hysteresis = true;
  EXPECT_EQ(scales(forgiving, "x.x.xx."), (Scales{8, 8, 8, 8, 8, 8, 4}));
  EXPECT_EQ(scales({.fixed = 5}, "xxx..."), Scales(6, 5));
}

TEST(RanksFp16, EqualsPlainTrainingWithMasterWeights) {
  for (const char* scale : {"fp16.loss_scale=128", "fp16.initial_scale_power=10"}) {
    for_each_stage([&](const Settings& stage) {
      Twins(make_mlp, stage + Settings{"fp16.enabled=true", scale, "gradient_accumulation_steps=2",
                                       "optimizer.params.lr=0.5"})
          .train(2);
    });
  }
}

TEST(RanksFp16, TheScalePreservesAGradientThatWouldUnderflow) {
  for_each_stage([](const Settings& stage) {
    for (const double scale : {1.0, 65536.0}) {
      Probe probe(stage + Settings{"fp16.enabled=true", fmt::format("fp16.loss_scale={}", scale),
                                   "optimizer.params.lr=1073741824"});
      probe.feed(0x1p-30);
      EXPECT_TRUE(probe.is(scale == 1 ? 0 : -1));
    }
  });
}

TEST(RanksOverflow, OneBadElementOnOneRankSkipsTheStepOnAllAndLeavesNoTrace) {
  const Settings rest{R"(optimizer={"type": "Adam", "params": {"lr": 0.1}})",
                      R"(scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 5}})",
                      "gradient_accumulation_steps=2", "fp16.initial_scale_power=4"};
  for (const bool fp16 : {true, false}) {
    for_each_stage([&](const Settings& stage) {
      const Settings settings =
          stage + rest + Settings{fp16 ? "fp16.enabled=true" : "bf16.enabled=true"};
      Probe calm(settings);
      Probe upset(settings);
      const std::vector<double> faults{0, INFINITY, 0, NAN, 0, 0};
      const std::vector<double> expected_scales{16, 16, 16, 16, 8, 8};
      for (size_t i = 0; i < faults.size(); ++i) {
        const at::Tensor gradient = at::ones({100});
        if (world().rank() == world().size() - 1) gradient[77].add_(faults[i]);
        upset.feed(gradient);
        const Update update = *upset.feed(0.25 * static_cast<double>(i));
        EXPECT_EQ(update.skipped, faults[i] != 0);
        EXPECT_EQ(update.loss_scale, fp16 ? std::optional(expected_scales[i]) : std::nullopt);
        if (update.skipped) continue;
        calm.feed(1);
        EXPECT_EQ(calm.feed(0.25 * static_cast<double>(i))->lr, update.lr);
      }
      EXPECT_FALSE(calm.is(0));
      EXPECT_TRUE(identical(upset.value(), calm.value()));
    });
  }
}

TEST(RanksOverflow, AtTheLowestScaleIsAnError) {
  for_each_stage([](const Settings& stage) {
    Probe probe(stage + Settings{"fp16.enabled=true", "fp16.initial_scale_power=2"});
    for (int update = 0; update < 3; ++update) probe.feed(NAN);
    EXPECT_TRUE(fails_with("lowest loss scale", [&] { probe.feed(NAN); }));
  });
}

TEST(RanksTorchAutocast, EqualsPlainAutocastAndScalesOnlyFp16) {
  const at::DeviceType device = test_device().type();
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for_each_stage([&](const Settings& stage) {
      at::manual_seed(1);
      const auto net = make_mlp();
      at::manual_seed(1);
      const auto twin = make_mlp();
      net->to(test_device());
      twin->to(test_device());
      Engine engine(
          net,
          config_with(stage + Settings{"torch_autocast.enabled=true", "fp16.initial_scale_power=0",
                                       type == at::kHalf ? "torch_autocast.dtype=float16"
                                                         : "torch_autocast.dtype=bfloat16"}),
          quiet());
      const at::Tensor x = samples(4, 1).to(test_device());
      const at::Tensor loss = engine.forward(&Net::loss, net, x);
      EXPECT_FALSE(at::autocast::is_autocast_enabled(device));
      EXPECT_FALSE(identical(loss, twin->loss(x)));
      at::autocast::set_autocast_dtype(device, type);
      at::autocast::set_autocast_enabled(device, true);
      const at::Tensor expected = twin->loss(x);
      at::autocast::set_autocast_enabled(device, false);
      at::autocast::clear_cache();
      EXPECT_TRUE(identical(loss, expected));
      expected.backward();
      engine.backward(loss);
      EXPECT_TRUE(close(engine.gradient(net->parameters()[0]), twin->parameters()[0].grad(), 1e-6));
      EXPECT_EQ(engine.step()->loss_scale.has_value(), type == at::kHalf);
    });
  }
}

}  // namespace
}  // namespace deepshard::testing
