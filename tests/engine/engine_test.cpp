#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/embedding.h>

namespace deepshard::testing {
namespace {

std::shared_ptr<torch::nn::Module> holding(const std::vector<at::Tensor>& weights) {
  auto model = std::make_shared<torch::nn::Module>();
  for (size_t i = 0; i < weights.size(); ++i)
    model->register_parameter("w" + std::to_string(i), weights[i]);
  return model;
}

Verdict refuses(std::string_view part, const std::shared_ptr<torch::nn::Module>& model,
                const Settings& settings = {}) {
  return fails_with(part, [&] { const Engine engine(model, config_with(settings), quiet()); });
}

TEST(RanksEngine, RankZerosParametersAndBuffersReachAllRanks) {
  const auto build = [](int seed) {
    at::manual_seed(seed);
    auto net = make_odd_sizes();
    net->register_buffer("noise", at::randn({5, 3}).t());
    net->register_buffer("count", at::ones({}, at::kLong) * seed);
    return net;
  };
  for_each_stage([&](const Settings& stage) {
    const auto net = build(world().rank());
    const auto first = build(0);
    net->to(test_device());
    Engine engine(net, config_with(stage), quiet());
    EXPECT_EQ(engine.mesh().data().transport(), expected_transport());
    EXPECT_EQ(engine.mesh().data().transport(test_device()), expected_transport(true));
    engine.with_whole_weights(
        [&] { EXPECT_TRUE(identical(net->parameters(), first->parameters())); });
    for (const auto& b : first->named_buffers()) {
      EXPECT_TRUE(identical(net->named_buffers()[b.key()], b.value())) << b.key();
    }
  });
}

TEST(RanksEngine, RanksThatDisagreeAllStop) {
  if (world().size() == 1) GTEST_SKIP();
  const int odd = world().rank() == 1 ? 1 : 0;
  EXPECT_TRUE(refuses("w0", holding({at::ones({3 + odd})})));
  EXPECT_TRUE(
      refuses("gradient_clipping", make_mlp(), {"gradient_clipping=" + std::to_string(odd)}));
  EXPECT_TRUE(refuses("null", odd == 1 ? nullptr : make_mlp()));
}

TEST(RanksEngine, EditsOfParametersBetweenStepsCount) {
  for (const char* precision : {"bf16.enabled=false", "bf16.enabled=true"}) {
    for_each_stage([&](const Settings& stage) {
      const auto model = holding({at::ones({200}, test_device()), at::ones({200}, test_device())});
      const auto weights = model->parameters();
      Engine engine(model, config_with(stage + Settings{precision}), quiet());
      engine.with_whole_weights([&] {
        weights[0].detach().fill_(5);
        weights[1].set_data(weights[1].detach() * 9);
      });
      engine.backward(engine.forward([&] { return (weights[0] + weights[1]).sum(); }));
      engine.step();
      engine.with_whole_weights([&] {
        EXPECT_TRUE(close(weights[0], at::ones({200}) * 4, 0));
        EXPECT_TRUE(close(weights[1], at::ones({200}) * 8, 0));
      });
    });
  }
}

TEST(RanksEngine, EditsThatDifferBetweenRanksAreRefused) {
  if (world().size() == 1) GTEST_SKIP();
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(4, 50).max_norm(1));
  Engine engine(table, config_with({}), quiet());
  engine.backward(table(at::ones({1}, at::kLong) * world().rank()).sum());
  EXPECT_TRUE(fails_with("weight was edited differently", [&] { engine.step(); }));
}

TEST(RanksEngine, AViewFromBeforeTheEngineFollowsItsParameterOrCannotBeUsed) {
  for_each_stage([](const Settings& stage) {
    const auto model = holding({at::ones({30, 2}, test_device())});
    const at::Tensor view = model->parameters()[0].t();
    Engine engine(model, config_with(stage + Settings{"optimizer.params.lr=0.25"}), quiet());
    for (const double expected : {60.0, 15.0}) {
      engine.backward(engine.forward([&] { return view.square().sum(); }));
      EXPECT_EQ(engine.step()->loss, expected);
    }
  });
  const auto model = holding({at::ones({3, 2}), at::ones({3, 2})});
  const at::Tensor view = model->parameters()[0].t();
  const Engine engine(model, config_with({"bf16.enabled=true"}), quiet());
  EXPECT_TRUE(fails_with("a view of parameter w0 from before", [&] { view.sum(); }));
}

TEST(RanksEngine, ATensorThatAParameterWasPartOfCannotBeReadStale) {
  for_each_stage([](const Settings& stage) {
    const at::Tensor packed = at::ones({4, 60}, test_device());
    const auto model = holding({packed[0], packed[1].detach()});
    const at::Tensor frozen = model->register_parameter("frozen", packed[2], false);
    const at::Tensor buffer = model->register_buffer("buffer", packed[3]);
    const std::vector<at::Tensor> weights = model->parameters();
    Engine engine(model, config_with(stage + Settings{"optimizer.params.lr=0.25"}), quiet());
    // Both parameters go from 1 to 1/2, as in plain SGD.
    for (const double expected : {240.0, 150.0}) {
      engine.backward(engine.forward(
          [&] { return (weights[0].square() + weights[1].square() + frozen + buffer).sum(); }));
      EXPECT_EQ(engine.step()->loss, expected);
    }
    EXPECT_TRUE(fails_with("was a part of this tensor", [&] { packed.sum(); }));
  });
}

TEST(Engine, RefusesWhatItWouldTrainWrongly) {
  const at::Tensor shared = at::ones({6});
  EXPECT_TRUE(refuses("same memory",
                      holding({shared.slice(0, 0, 4).detach(), shared.slice(0, 2).detach()})));
  EXPECT_TRUE(refuses("complex", holding({at::ones({2}, at::kComplexFloat)})));
  EXPECT_TRUE(refuses("no parameter that needs a gradient", holding({})));
  EXPECT_TRUE(refuses("amp", make_mlp(), {"amp.enabled=true"}));
  EXPECT_TRUE(refuses("default_optimizer", make_mlp(), {"optimizer=null"}));
}

TEST(Engine, RefusesCallsThatWouldLoseAGradient) {
  const auto net = make_mlp();
  Engine engine(net, config_with({}), quiet());
  const at::Tensor x = samples(4, 1);
  EXPECT_TRUE(fails_with("no backward", [&] { engine.step(); }));
  EXPECT_TRUE(fails_with("gradients enabled", [&] { engine.backward(net->loss(x).detach()); }));
  engine.backward(net->loss(x), {.count = 4});
  EXPECT_TRUE(fails_with("count", [&] { engine.backward(net->loss(x)); }));
  EXPECT_TRUE(fails_with("Engine::backward", [&] { net->loss(x).backward(); }));
  engine.step();
  net->loss(x).backward();
  EXPECT_TRUE(fails_with("did not come through", [&] { engine.backward(net->loss(x)); }));
}

TEST(Engine, RefusesAParameterThatWasAddedLater) {
  const auto net = make_mlp();
  Engine engine(net, config_with({}), quiet());
  net->register_parameter("late", at::ones({2}));
  engine.backward(net->loss(samples(4, 1)));
  EXPECT_TRUE(fails_with("parameter late was absent", [&] { engine.step(); }));
}

TEST(Engine, AGraphFromBeforeAStepIsRefusedAsInPlainLibTorch) {
  const auto net = make_mlp();
  Engine engine(net, config_with({}), quiet());
  const at::Tensor stale = net->loss(samples(4, 1));
  engine.backward(net->loss(samples(4, 2)));
  engine.step();
  EXPECT_TRUE(fails_with("modified by an inplace operation", [&] { engine.backward(stale); }));
  EXPECT_TRUE(fails_with("earlier failure", [&] { engine.step(); }));
}

TEST(Engine, LogsWhatTheConfigAsksFor) {
  std::string log;
  const auto net = make_mlp();
  Engine engine(net,
                config_with({"steps_per_print=2", "wall_clock_breakdown=true",
                             "activation_checkpointing={}", "gradient_cliping=1"}),
                quiet(&log));
  for (int step = 0; step < 3; ++step) {
    engine.backward(net->loss(samples(4, 1)) / 10);
    engine.step();
  }
  for (const char* part : {"did you mean gradient_clipping", "has not called deepshard::checkpoint",
                           "step 2: loss", "step 2: forward"}) {
    EXPECT_TRUE(contains(log, part));
  }
  EXPECT_FALSE(contains(log, "step 3"));
}

TEST(RanksEngine, AHookThatARecomputationWouldAddAgainIsRefused) {
  const auto block = [](const std::shared_ptr<Net>& net, const at::Tensor& x, size_t hooked) {
    net->parameters()[hooked].register_hook([](const at::Tensor& gradient) { return -gradient; });
    return net->loss(x);
  };
  for_each_stage([&](const Settings& stage) {
    for (const size_t hooked : {0, 1}) {
      const auto net = make_mlp();
      const at::Tensor unread = net->register_parameter("unread", at::ones({3}));
      net->to(test_device());
      Engine engine(net, config_with(stage), quiet());
      const at::Tensor loss = engine.forward(
          [&](const at::Tensor& x) { return unread.sum() + checkpoint(block, net, x, hooked); },
          samples(4, 1));
      EXPECT_TRUE(fails_with("register it outside the region", [&] { engine.backward(loss); }));
      world().barrier();
    }
  });
  EXPECT_TRUE(fails_with("would run twice",
                         [&] { checkpoint(block, make_mlp(), samples(4, 1), 0).backward(); }));
}

TEST(Engine, Tf32HoldsWhileTheEngineLivesUnlessDeterminismIsRequired) {
  const auto engine_with = [](const char* setting) {
    return std::optional<Engine>(std::in_place, make_mlp(), config_with({setting}), quiet());
  };
  auto fast = engine_with("deepshard.tf32=true");
  EXPECT_TRUE(at::globalContext().allowTF32CuBLAS());
  auto exact = engine_with("deterministic_mode=true");
  EXPECT_FALSE(at::globalContext().allowTF32CuBLAS());
  fast.reset();
  EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
  exact.reset();
  EXPECT_FALSE(at::globalContext().allowTF32CuBLAS());
}

TEST(Engine, DeterministicModeHoldsWhileTheEngineLives) {
  {
    const Engine engine(make_mlp(), config_with({"deterministic_mode=true"}), quiet());
    EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
    EXPECT_FALSE(at::globalContext().allowTF32CuDNN());
  }
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
}

}  // namespace
}  // namespace deepshard::testing
