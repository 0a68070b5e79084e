#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <deepshard/tests/precision/probe.h>

namespace deepshard::testing {
namespace {

TEST(RanksBf16, Fp32AccumulationKeepsSmallTerms) {
  for_each_stage([](const Settings& stage) {
    // A learning rate of 513 undoes the mean over the micro-batches.
    Probe probe(stage + Settings{"bf16.enabled=true", "data_types.grad_accum_dtype=fp32",
                                 "gradient_accumulation_steps=513", "optimizer.params.lr=513"});
    probe.feed(1);
    for (int term = 0; term < 512; ++term) probe.feed(1.0 / 1024);
    EXPECT_TRUE(probe.is(-1.5));
  });
}

TEST(RanksBf16, ALargeGradientIsReducedWithoutOverflowOrScaling) {
  const auto million = static_cast<double>(c10::BFloat16(1e6F));
  for_each_stage([&](const Settings& stage) {
    Probe probe(stage + Settings{"bf16.enabled=true"});
    const Update update = *probe.feed(1e6);
    EXPECT_FALSE(update.skipped);
    EXPECT_NEAR(update.grad_norm, 10 * million, 10 * million / 256);
    EXPECT_TRUE(close(probe.value(), at::full({100}, -million), 1.0 / 128));
  });
}

TEST(RanksBf16, MasterWeightsKeepStepsThatBf16WouldLose) {
  for_each_stage([](const Settings& stage) {
    Probe probe(stage + Settings{"bf16.enabled=true"}, 1);
    for (int step = 0; step < 64; ++step) probe.feed(-1.0 / 1024);
    EXPECT_EQ(probe.weight.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(probe.is(1.0625));
  });
}

TEST(RanksBf16, BuffersAndBatchNormKeepTheirType) {
  for_each_stage([](const Settings& stage) {
    const auto net = make_stateful();
    net->to(test_device());
    const at::Tensor frequencies = at::arange(1, 65).to(at::kFloat).pow(-0.37);
    net->register_buffer("frequencies", frequencies.clone());
    Engine engine(net, config_with(stage + Settings{"bf16.enabled=true"}), quiet());
    engine.backward(engine.forward(&Net::loss, net, samples(4, 1)));
    EXPECT_FALSE(engine.step()->skipped);
    EXPECT_TRUE(identical(net->named_buffers()["frequencies"], frequencies));
    EXPECT_EQ(net->named_buffers()["norm.running_var"].scalar_type(), at::kFloat);
    EXPECT_EQ(net->named_parameters()["norm.weight"].scalar_type(), at::kFloat);
    EXPECT_EQ(net->named_parameters()["conv.weight"].scalar_type(), at::kBFloat16);
  });
}

TEST(RanksBf16, EqualsPlainTrainingWithMasterWeights) {
  for (const char* type : {"fp32", "bf16"}) {
    for_each_stage([&](const Settings& stage) {
      Twins(make_mlp, stage + Settings{"bf16.enabled=true", "gradient_accumulation_steps=2",
                                       std::string("data_types.grad_accum_dtype=") + type})
          .train(1);
    });
  }
}

TEST(RanksCounts, ReachNoHookAndOverflowNoType) {
  for (const char* types : {"bf16.enabled=false", "bf16.enabled=true",
                            "communication_data_type=fp16", "data_types.grad_accum_dtype=fp16"}) {
    Probe probe({types});
    probe.weight.register_hook([](const at::Tensor& g) { return g.clamp(-8, 8); });
    probe.engine.backward((probe.weight.to(at::kFloat) * 10).sum(), {.count = 1 << 17});
    probe.engine.step();
    EXPECT_TRUE(probe.is(-8)) << types;
  }
}

TEST(RanksCommunicationType, NarrowsGradientsOnlyIfAsked) {
  const double fine = 1 + 1.0 / 1024;
  for_each_stage([&](const Settings& stage) {
    Probe whole(stage);
    whole.feed(fine);
    EXPECT_TRUE(close(whole.value(), at::full({100}, -fine), 1e-6));
    Probe narrowed(stage + Settings{"communication_data_type=bf16"});
    narrowed.feed(fine);
    EXPECT_TRUE(close(narrowed.value(), at::full({100}, world().size() > 1 ? -1 : -fine), 1e-6));
  });
}

TEST(RanksBf16, ALongSumOfGradientsLosesNothingByDefault) {
  constexpr int kMicroBatches = 300;
  const auto net = make_mlp();
  const at::Tensor weight = net->register_parameter("weight", at::ones({2}));
  Engine engine(net,
                config_with({"bf16.enabled=true",
                             fmt::format("gradient_accumulation_steps={}", kMicroBatches)}),
                quiet());
  for (int micro = 1; micro < kMicroBatches; ++micro) {
    engine.backward(weight.sum());
    engine.step();
  }
  EXPECT_TRUE(close(engine.gradient(weight), at::ones({2}), 1e-6));
}

}  // namespace
}  // namespace deepshard::testing
