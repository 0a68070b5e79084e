#include <ATen/TensorOperators.h>
#include <deepshard/tests/support/twins.h>
#include <fmt/format.h>

namespace deepshard::testing {
namespace {

std::string optimizer_block(std::string_view type, std::string_view params) {
  return fmt::format(R"(optimizer={{"type": "{}", "params": {{{}}}}})", type, params);
}

std::string adam() {
  return optimizer_block("AdamW", R"("lr": 0.01, "weight_decay": 0.1, "eps": 1e-6)");
}
std::string lamb() {
  return optimizer_block("Lamb", R"("lr": 0.05, "weight_decay": 0.1, "eps": 1e-6)");
}

TEST(RanksParity, EveryOptimizerEqualsPlainTraining) {
  for (const std::string& rule :
       {adam(), lamb(), optimizer_block("Adam", R"("lr": 0.01, "weight_decay": 0.1, "eps": 1e-6)"),
        optimizer_block("Adam",
                        R"("lr": 0.01, "weight_decay": 0.1, "eps": 1e-6, "adam_w_mode": false)"),
        optimizer_block("SGD", R"("lr": 0.1, "weight_decay": 0.1)"),
        optimizer_block("SGD", R"("lr": 0.1, "momentum": 0.9, "dampening": 0.3)"),
        optimizer_block("SGD",
                        R"("lr": 0.1, "momentum": 0.9, "nesterov": true, "weight_decay": 0.1)"),
        optimizer_block("Adagrad", R"("lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1,
                                "initial_accumulator_value": 0.01)"),
        optimizer_block("Lion", R"("lr": 0.01, "betas": [0.9, 0.95], "weight_decay": 0.5)"),
        optimizer_block("Lamb", R"("lr": 0.05, "eps_inside_sqrt": true, "bias_correction": false,
                             "min_coeff": 0.04, "max_coeff": 0.2)")}) {
    SCOPED_TRACE(rule);
    for_each_stage(
        [&](const Settings& stage) { Twins(make_mlp, stage + Settings{rule}).train(3); });
    Twins(make_mlp, {rule, "zero_optimization.stage=2", "deepshard.cpu.fused_kernels=false"})
        .train(3);
  }
}

TEST(RanksParity, EveryModelEqualsPlainTraining) {
  for (const auto make : {make_mlp, make_tied, make_odd_sizes, make_stateful, make_branching}) {
    for (const char* overlap : {"true", "false"}) {
      for_each_stage(
          [&](const Settings& stage) {
            Twins(make, stage + Settings{optimizer_block("SGD", R"("lr": 0.2, "momentum": 0.5)"),
                                         "gradient_accumulation_steps=2",
                                         "zero_optimization.reduce_bucket_size=64",
                                         std::string("zero_optimization.overlap_comm=") + overlap})
                .train(3);
          },
          make == make_branching);
    }
  }
}

TEST(RanksParity, ParametersThatNoRankUsedGetNoDecayAndNoStep) {
  for_each_stage(
      [](const Settings& stage) { Twins(make_branching, stage + Settings{adam()}).train(8); },
      true);
}

TEST(RanksShardEdges, OddSizesAndMixedTypesHoldForAnyBucketSize) {
  for (const std::string& rule : {adam(), lamb()}) {
    for (const int size : {0, 1, 7, 100, 1001, 500'000'000}) {
      const std::string bucket = fmt::format("zero_optimization.reduce_bucket_size={}", size);
      SCOPED_TRACE(rule + bucket);
      for_each_stage([&](const Settings& stage) {
        Twins(make_odd_sizes, stage + Settings{rule, bucket}).train(3);
      });
    }
  }
}

TEST(RanksClipping, CoversTheWholeModelOnce) {
  for (const auto make : {make_tied, make_odd_sizes}) {
    for (const char* offload : {"none", "cpu"}) {
      for_each_stage([&](const Settings& stage) {
        Twins(make, stage + Settings{"gradient_clipping=0.01", "optimizer.params.lr=20",
                                     "zero_optimization.reduce_bucket_size=500",
                                     std::string("zero_optimization.offload_optimizer.device=") +
                                         offload})
            .train(2);
      });
    }
  }
}

TEST(RanksClipping, AppliesIn16Bits) {
  for (const auto& [offload, type] : {std::pair{"none", "bf16.enabled=true"},
                                      {"cpu", "bf16.enabled=true"},
                                      {"cpu", R"(fp16={"enabled": true, "loss_scale": 64})"}}) {
    for_each_stage([&](const Settings& stage) {
      Twins(make_tied,
            stage + Settings{"gradient_clipping=0.01", "optimizer.params.lr=400", type,
                             std::string("zero_optimization.offload_optimizer.device=") + offload})
          .train(1);
    });
  }
}

TEST(RanksParameterGroups, SetLearningRateAndWeightDecayByName) {
  for_each_stage([](const Settings& stage) {
    const auto net = make_mlp();
    net->to(test_device());
    std::map<std::string, at::Tensor> before;
    Engine engine(net,
                  config_with(stage + Settings{"optimizer.params.weight_decay=0.5",
                                               R"(deepshard.parameter_groups=[
                                                  {"match": ["*.bias", "norm.*"], "weight_decay": 0},
                                                  {"match": "out.*", "lr_scale": 0.5}])"}),
                  quiet());
    engine.with_whole_weights([&] {
      for (const auto& item : net->named_parameters()) before[item.key()] = item->detach().clone();
    });
    engine.backward(engine.forward(&Net::loss, net, samples(4, 1)) * 0);
    engine.step();
    const std::map<std::string, double> kept{{"in.weight", 0.5},   {"in.bias", 1},
                                             {"norm.weight", 1},   {"norm.bias", 1},
                                             {"out.weight", 0.75}, {"out.bias", 1}};
    engine.with_whole_weights([&] {
      for (const auto& item : net->named_parameters()) {
        EXPECT_TRUE(close(item.value(), before[item.key()] * kept.at(item.key()), 1e-6))
            << item.key();
      }
    });
  });
}

TEST(RanksParameterGroups, RefuseAPatternThatMatchesNothing) {
  EXPECT_TRUE(fails_with("matches no parameter", [] {
    const Engine engine(
        make_mlp(), config_with({R"(deepshard.parameter_groups=[{"match": "*.bais"}])"}), quiet());
  }));
}

}  // namespace
}  // namespace deepshard::testing
