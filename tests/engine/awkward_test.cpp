// Models and loops that sharding engines get wrong.
#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/serialize.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

const char* const kAdamW =
    R"(optimizer={"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}})";

/// One embedding for the encoder, the decoder and the head, and a GRU that is called 40 times.
struct Decoder : Net {
  Decoder(bool sparse, bool moves)
      : table(register_module("table", nn::Embedding(nn::EmbeddingOptions(11, 6).sparse(sparse)))),
        repacks(moves) {}

  Tensor loss(const Tensor& x) override {
    if (repacks) {
      for (const Tensor& weight : gru->parameters()) weight.set_data(weight.detach().clone());
    }
    const Tensor tokens = x.abs().mul(50).to(at::kLong).remainder(11).t();
    Tensor state = table(tokens).mean(0, true);
    std::vector<Tensor> outputs(kFeatures);
    for (int64_t i = 0; i < kFeatures; ++i)
      std::tie(outputs[i], state) = gru(table(tokens.slice(0, i, i + 1)), state);
    const Tensor hidden = at::cat(outputs).flatten(0, 1);
    return at::cross_entropy_loss(
        table->options.sparse() ? hidden : at::linear(hidden, table->weight),
        tokens.roll(1, 0).flatten().remainder(6));
  }

  nn::Embedding table;
  nn::GRU gru = register_module("gru", nn::GRU(6, 6));
  bool repacks;
};

TEST(RanksAwkward, AReusedGruEqualsPlainTrainingEvenWithSparseGradientsOrMovedParameters) {
  for (const auto& [sparse, moves] : {std::pair{false, false}, {true, true}}) {
    const bool in_place =
        !sparse || !test_device().is_cpu();  // the simulated device has no sparse tensors

    for_each_stage([&](const Settings& stage) {
      Twins([=] { return std::make_shared<Decoder>(sparse, moves); },
            stage + Settings{"optimizer.params.lr=0.5",
                             in_place ? "gradient_clipping=0"
                                      : "deepshard.cpu.gradients_in_place=false"})
          .train(2);
    });
  }
}

/// The first sample decides the order of two layers, and which heads take part.
struct Wayward : Net {
  Tensor loss(const Tensor& x) override {
    const bool swapped = x[0][0].item<double>() > 0;
    Tensor h = (swapped ? second(first(x).tanh()) : first(second(x).tanh())).tanh();
    if (x[0][1].item<double>() > 0.5) h = h + sometimes(h);
    return (h - x.sin()).square().mean();
  }

  nn::Linear first = register_module("first", nn::Linear(kFeatures, kFeatures));
  nn::Linear second = register_module("second", nn::Linear(kFeatures, kFeatures));
  nn::Linear sometimes = register_module("sometimes", nn::Linear(kFeatures, kFeatures));
  nn::Linear never = register_module("never", nn::Linear(kFeatures, 2));
};

std::shared_ptr<Net> make_wayward() { return std::make_shared<Wayward>(); }

TEST(RanksAwkward, RanksMayUseOtherParametersInOtherOrders) {
  for_each_stage(
      [](const Settings& stage) {
        std::string log;
        Twins(make_wayward, stage + Settings{kAdamW, "zero_optimization.reduce_bucket_size=1"},
              quiet(&log))
            .train(6);
        if (world().rank() == 0) {
          EXPECT_TRUE(contains(log, "never.weight, never.bias; freeze"));
        }
        EXPECT_FALSE(contains(log, "first.weight"));
      },
      true);
}

TEST(RanksAwkward, TheOrderMayChangeFromStepToStepAtEveryStage) {
  for_each_stage([](const Settings& stage) {
    Twins twins(make_wayward,
                stage + Settings{kAdamW, "zero_optimization.stage3_max_live_parameters=4000"});
    for (int step = 0; step < 8; ++step) {
      const Tensor x = samples(4, step);
      twins.engine.backward(twins.engine.forward(&Net::loss, twins.net, x));
      const Tensor loss = twins.twin->loss(x);
      twins.plain.backward(loss);
      twins.expect_update(twins.engine.step(), loss.item<double>(), 1);
    }
  });
}

TEST(RanksAwkward, WhatMessagesCannotServeFailsAtOnceAndNamesTheParameter) {
  if (!gathers_in_lockstep()) GTEST_SKIP();
  Twins diverging(make_wayward, stage_three());
  EXPECT_TRUE(fails_with("gathering parameter first.", [&] {
    diverging.engine.forward(&Net::loss, diverging.net,
                             at::full({2, kFeatures}, world().rank() - 0.5));
  }));
  Twins lonely(make_mlp, stage_three());
  EXPECT_TRUE(fails_with("gathering parameter in.", [&] {
    if (world().rank() == 0) lonely.engine.forward(&Net::loss, lonely.net, samples(2, 1));
    lonely.engine.mesh().world().barrier();
  }));
}

void evaluate(Twins& twins) {
  const c10::InferenceMode inference;
  twins.net->eval();
  twins.twin->eval();
  EXPECT_TRUE(close(twins.engine.forward(&Net::loss, twins.net, samples(3, 99)),
                    twins.twin->loss(samples(3, 99)), 1e-4));
  twins.net->train();
  twins.twin->train();
}

TEST(RanksAwkward, EvaluationLeavesTrainingAloneEvenOnOneRankOrInsideAWindow) {
  for (const bool alone : {false, true}) {
    for_each_stage(
        [&](const Settings& stage) {
          Twins twins(make_stateful,
                      stage + Settings{"optimizer.params.lr=0.1", "gradient_accumulation_steps=2"});
          const std::vector<int64_t> sizes(world().size(), 4);
          for (int round = 0; round < 2; ++round) {
            double sum = twins.backward(sizes);
            twins.engine.step();
            if (!alone || world().rank() == 0) evaluate(twins);
            twins.forward(samples(4, 5));  // no backward follows
            sum += twins.backward(sizes);
            twins.expect_update(twins.engine.step(), sum, 2 * world().size());
            if (!alone || world().rank() == 0) evaluate(twins);
          }
        },
        alone);
  }
}

TEST(RanksAwkward, ParametersMayBeFrozenAndUnfrozenAndGetStateOnlyOnceTheyTrain) {
  const auto set_trainable = [](Net& net, const std::string& module, bool on) {
    for (const Tensor& weight : net.named_children()[module]->parameters())
      weight.set_requires_grad(on);
  };
  const NetMaker partly_frozen = [&] {
    auto net = make_mlp();
    set_trainable(*net, "in", false);
    return net;
  };
  for_each_stage([&](const Settings& stage) {
    Twins twins(partly_frozen, stage + Settings{kAdamW});
    const auto state = [&] { return twins.engine.memory_report()(MemoryKind::optimizer).now; };
    const int64_t at_first = state();
    for (const auto& [module, on] :
         {std::pair{"out", false}, {"out", true}, {"in", true}, {"norm", false}}) {
      twins.train(2);
      evaluate(twins);
      EXPECT_EQ(state() == at_first, std::string_view(module) != "norm");
      set_trainable(*twins.net, module, on);
      set_trainable(*twins.twin, module, on);
    }
    twins.train(2);
    EXPECT_GT(state(), 1.9 * at_first);
  });
}

TEST(RanksAwkward, ALeftoverZeroGradIsHarmlessAndGradIsReadThroughTheEngine) {
  for_each_stage([](const Settings& stage) {
    Twins twins(make_mlp, stage + Settings{"gradient_accumulation_steps=2"});
    StepResult update;
    double sum = 0;
    for (int micro = 1; micro <= 2; ++micro) {
      twins.net->zero_grad(false);
      const Tensor x = samples(4, micro);
      twins.engine.backward(twins.engine.forward(&Net::loss, twins.net, x));
      sum += twins.twin->loss(x).item<double>();
      twins.twin->loss(x).backward();
      EXPECT_TRUE(fails_with("gradient_clipping",
                             [&] { nn::utils::clip_grad_norm_(twins.net->parameters(), 1); }));
      EXPECT_TRUE(fails_with("Engine::gradient", [&] { twins.net->parameters()[0].grad().sum(); }));
      EXPECT_TRUE(close(twins.engine.gradient(twins.net->parameters()[0]),
                        twins.twin->parameters()[0].grad() / micro, 1e-5));
      twins.net->zero_grad();
      update = twins.engine.step();
    }
    twins.plain.backward(twins.twin->loss(samples(4, 1)) * 0);  // takes what .grad holds
    twins.expect_update(update, sum, 2);
  });
}

TEST(RanksAwkward, TorchSaveWritesFullParametersOfAnOrdinarySizeOrIsRefused) {
  const auto saved = [](const std::shared_ptr<nn::Module>& module) {
    std::ostringstream stream;
    torch::save(module, stream);
    return stream.str();
  };
  for_each_stage([&](const Settings& stage) {
    Twins twins(make_mlp, stage + Settings{"optimizer.params.lr=0.1"});
    twins.train(1);
    const auto layer = twins.net->named_children()["out"];
    if (stage == stage_three() && world().size() > 1) {
      EXPECT_TRUE(fails_with("with_whole_weights", [&] { saved(layer); }));
    }
    std::string bytes;
    twins.engine.with_whole_weights([&] { bytes = saved(layer); });
    EXPECT_NEAR(bytes.size(), saved(twins.twin->named_children()["out"]).size(), 256);
    nn::Linear loaded(67, 35);
    torch::load(loaded, bytes.data(), bytes.size(), at::kCPU);
    EXPECT_TRUE(close(loaded->weight, twins.twin->named_parameters()["out.weight"], 1e-5));
  });
}

TEST(RanksAwkward, AShardedParameterIsGatheredOrNamedButNeverAPlaceholder) {
  if (world().size() == 1) GTEST_SKIP();
  Twins twins(make_tied, stage_three() + Settings{"optimizer.params.lr=0.1"});
  const Tensor weight = twins.net->named_parameters()["mix.weight"];
  const Tensor plain = twins.twin->named_parameters()["mix.weight"];
  const Tensor average = at::zeros({24, 24}, test_device());
  twins.train(1);
  twins.engine.forward([&] { average.lerp_(weight.detach(), 1); });
  EXPECT_TRUE(close(average, plain, 1e-5));
  EXPECT_TRUE(fails_with("parameter mix.weight is sharded", [&] { average.add(weight); }));
  EXPECT_TRUE(fails_with("parameter mix.weight is sharded", [&] { weight.data_ptr(); }));
  EXPECT_TRUE(fails_with("mix.weight is sharded by ZeRO stage 3, and cannot be edited",
                         [&] { twins.engine.forward([&] { weight.detach()[3].zero_(); }); }));
  twins.engine.with_whole_weights([&] { weight.data().fill_(0.5); }, {weight});
  EXPECT_EQ(twins.engine.forward([&] { return weight.mean().item<double>(); }), 0.5);
  EXPECT_TRUE(fails_with("edited differently", [&] {
    twins.engine.with_whole_weights([&] { weight.data().fill_(world().rank()); });
  }));
  EXPECT_EQ(twins.engine.forward([&] { return weight.mean().item<double>(); }), 0.5);
}

TEST(RanksAwkward, TwoEnginesMayShareAGraph) {
  for_each_stage([](const Settings& stage) {
    Twins maker(make_mlp, stage + Settings{"optimizer.params.lr=0.1"});
    Twins critic(make_wayward, stage + Settings{"optimizer.params.lr=0.1"});
    const auto judged = [](Net& first, Net& second, const Tensor& x) {
      return second.loss(x * first.loss(x));
    };
    for (int step = 0; step < 3; ++step) {
      const Tensor x = samples(4, step);
      const Tensor loss = maker.engine.forward(judged, *maker.net, *critic.net, x);
      maker.engine.backward(-loss, {.retain_graph = true});
      critic.engine.backward(loss);
      const Tensor expected = judged(*maker.twin, *critic.twin, x);
      critic.plain.backward(expected);
      maker.twin->zero_grad();
      maker.plain.backward(-judged(*maker.twin, *critic.twin, x));
      critic.twin->zero_grad();
      maker.expect_update(maker.engine.step(), -expected.item<double>(), 1);
      critic.expect_update(critic.engine.step(), expected.item<double>(), 1);
    }
  });
}

TEST(RanksAwkward, ReplicasThatDriftAreFoundByThePeriodicCheck) {
  if (world().size() == 1) GTEST_SKIP();
  Twins twins(make_mlp, {"deepshard.replica_check_interval=2", "optimizer.params.lr=0.1"});
  twins.train(1);
  // Each step looks at a sample of the elements, and this one is not among them.
  twins.net->named_parameters()["out.weight"].data()[0][1].add_(world().rank());
  EXPECT_TRUE(fails_with("out.weight is no longer the same", [&] { twins.train(1); }));
}

}  // namespace
}  // namespace deepshard::testing
