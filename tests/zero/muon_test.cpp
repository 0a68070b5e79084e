#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::testing {
namespace {

Settings with_muon(const std::string& method = "gram") {
  return {R"(optimizer={"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.005, "eps": 1e-4,
                                                   "weight_decay": 0.1, "momentum": 0.8}})",
          "optimizer.params.ns_method=" + method, "gradient_clipping=0.5",
          "train_micro_batch_size_per_gpu=5", "zero_optimization.reduce_bucket_size=900"};
}

TEST(RanksMuon, EqualsPlainTrainingAtEveryStage) {
  for_each_stage([](const Settings& stage) {
    Twins(make_mlp, with_muon() + stage).train(3);
    Twins(make_odd_sizes, with_muon("standard") + stage).train(2);
    Twins(make_stateful, with_muon() + stage + Settings{"gradient_accumulation_steps=2"}).train(2);
  });
}

TEST(RanksMuon, LeavesMatricesThatNoRankUsedAlone) {
  for_each_stage([](const Settings& stage) { Twins(make_branching, with_muon() + stage).train(3); },
                 true);
}

TEST(RanksMuon, WorksWithOffloadAndBf16) {
  const Scratch scratch;
  Twins(make_mlp,
        with_muon() + stage_three() +
            Settings{offload_to_disk("optimizer", scratch), offload_to_disk("param", scratch)})
      .train(2);
  // Orthogonalization magnifies the rounding errors of a gradient of low rank.
  Twins(make_mlp, with_muon() + Settings{"bf16.enabled=true", "zero_optimization.stage=2",
                                         "train_micro_batch_size_per_gpu=200"})
      .train(2);
}

TEST(RanksMuon, PassesVerifyInBf16EvenWithGradientsOfLowRank) {
  const auto net = make_mlp();
  net->to(test_device());
  Engine engine(net, config_with(with_muon() + stage_three() + Settings{"bf16.enabled=true"}),
                quiet());
  for (int step = 0; step < 3; ++step) {
    engine.verify(&Net::loss, net, samples(2, 10 * step + world().rank()));
    EXPECT_NO_THROW(engine.step());
  }
}

struct ProductCounter final : torch_ext::DispatchMode {
  void dispatch(torch_ext::OperatorCall& call) override {
    count += torch_ext::name_of(call.op()) == "aten::mm" ? 1 : 0;
    call.run();
  }
  int64_t count = 0;
};

TEST(RanksMuon, EachMatrixGoesToOneRankAndAllRanksGetAsMany) {
  const auto products = [](const Settings& stage, const Group& group) {
    const auto net = std::make_shared<torch::nn::Module>();
    net->register_parameter("stack", at::ones({9, 6, 10}));
    for (const char* name : {"a", "b", "c"}) net->register_parameter(name, at::ones({6, 10}));
    net->to(test_device());
    Options options = quiet();
    options.world = group;
    Engine engine(net, config_with(with_muon() + stage), options);
    engine.backward(engine.forward([&] {
      at::Tensor loss = at::zeros({}, test_device());
      for (const at::Tensor& weight : net->parameters()) loss = loss + weight.sum();
      return loss;
    }));
    ProductCounter counter;
    const torch_ext::DispatchModeGuard counting(counter);
    engine.step();
    return counter.count;
  };
  const int64_t all = products({}, Group());
  ASSERT_GT(all, 0);
  for_each_stage(
      [&](const Settings& stage) { EXPECT_EQ(products(stage, world()) * world().size(), all); });
}

}  // namespace
}  // namespace deepshard::testing
