// What a pipeline refuses, and how it finds its balance.
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/loss.h>
#include <torch/serialize/input-archive.h>

namespace deepshard::testing {
namespace {

torch::nn::Linear square_layer() {
  return {std::make_shared<torch::nn::LinearImpl>(kFeatures, kFeatures)};
}

void add_squares(Pipeline& layers, int count) {
  for (int i = 0; i < count; ++i) layers.add("square." + std::to_string(i), square_layer);
  layers.set_loss([](const at::Tensor& x) { return x.square().mean(); });
}

std::vector<MicroBatch> only_inputs(int count) {
  return std::vector(count, MicroBatch{{samples(4, 1)}});
}

Verdict refuses_layers(std::string_view part, const std::function<void(Pipeline&)>& add,
                       const Settings& more = {}) {
  return fails_with(part, [&] {
    Engine engine =
        pipeline_engine(add, in_stages() + Settings{"deepshard.timeout_seconds=3600"} + more);
    *engine.train_batch(only_inputs(5));
  });
}

TEST(RanksPipelineFaults, ABadListIsRefused) {
  EXPECT_TRUE(refuses_layers("no earlier layer",
                             [](Pipeline& p) { p.add("a", square_layer, {.pop = {"x"}}); }));
  EXPECT_TRUE(refuses_layers("no layer pops",
                             [](Pipeline& p) { p.add("a", square_layer, {.stash = {"x"}}); }));
  EXPECT_TRUE(refuses_layers("again",
                             [](Pipeline& p) { p.add("a", square_layer, {.stash = {"x", "x"}}); }));
  EXPECT_TRUE(refuses_layers("empty part", [](Pipeline& p) { p.add("a..b", square_layer); }));
  EXPECT_TRUE(refuses_layers("too few", [](Pipeline& p) { add_squares(p, world().size() - 1); }));
  EXPECT_TRUE(refuses_layers("inside layer square", [](Pipeline& p) {
    add_squares(p, 4);
    p.add("square", square_layer);
  }));
  const torch::nn::Linear outside = square_layer();
  EXPECT_TRUE(refuses_layers("made outside", [&](Pipeline& p) {
    add_squares(p, 4);
    p.add("own", [&] { return torch::nn::Linear(outside); });
  }));
  EXPECT_TRUE(refuses_layers(
      "adds up to", [](Pipeline& p) { add_squares(p, 9); },
      {"deepshard.pipeline.balance=" + Json(std::vector(world().size(), 2)).dump()}));
  EXPECT_TRUE(
      refuses_layers("matches no parameter", [](Pipeline& p) { add_squares(p, 4); },
                     {R"(deepshard.parameter_groups=[{"match": ["square.3.*", "square.4.*"]}])"}));
  EXPECT_NO_THROW(pipeline_engine(
      [](Pipeline& p) { add_squares(p, 4); },
      in_stages() + Settings{R"(deepshard.parameter_groups=[{"match": "square.3.*"}])"}));
}

TEST(RanksPipelineFaults, AFaultOnAnyStageEndsAllAtOnce) {
  for (int place = 0; place < 4; ++place) {
    for (const bool in_backward : {false, true}) {
      int calls = 0;
      EXPECT_TRUE(refuses_layers("the sample is corrupt", [&](Pipeline& p) {
        for (int i = 0; i < 4; ++i) {
          p.add(std::to_string(i), square_layer,
                [&, i](torch::nn::LinearImpl& layer, const at::Tensor& x) {
                  at::Tensor y = layer.forward(x);
                  if (i != place || ++calls != 3) return y;
                  if (!in_backward) throw Error("the sample is corrupt");
                  y.register_hook([](const at::Tensor&) { throw Error("the sample is corrupt"); });
                  return y;
                });
        }
        p.set_loss([](const at::Tensor& x) { return x.mean(); });
      }));
    }
  }
  EXPECT_TRUE(refuses_layers("layer two: it cannot be called with the 1 tensors", [](Pipeline& p) {
    add_squares(p, 4);
    p.add_function("two", [](const at::Tensor& a, const at::Tensor& b) { return a + b; });
  }));
  EXPECT_TRUE(refuses_layers("or call set_loss", [](Pipeline& p) {
    for (int i = 0; i < 4; ++i) p.add("same", square_layer);
  }));
}

TEST(RanksPipelineFaults, WhatStagesCouldNotShareIsRefused) {
  if (world().size() == 1) GTEST_SKIP();
  EXPECT_TRUE(fails_with("not a list of layers",
                         [] { Engine(make_mlp(), config_with(in_stages()), quiet()); }));
  const auto tied_around = [](const auto& make) {
    return [make](Pipeline& p) {
      p.add("ends", make);
      add_squares(p, 3);
      p.add("ends", make);
    };
  };
  EXPECT_TRUE(refuses_layers("running statistics",
                             tied_around([] { return torch::nn::BatchNorm1d(kFeatures); })));
  EXPECT_TRUE(refuses_layers("starts differently", tied_around([] {
                               at::manual_seed(world().rank());
                               return square_layer();
                             })));
  EXPECT_TRUE(refuses_layers("edit a clone", [](Pipeline& p) {
    p.add("first", square_layer,
          [](torch::nn::LinearImpl& layer, const at::Tensor& x) {
            return std::vector(2, layer.forward(x));
          },
          {.stash = {"x"}});
    for (int i = 2; i < world().size(); ++i)
      p.add_function("pass", [](const at::Tensor& x) { return x; });
    p.add_function(
        "last",
        [](const at::Tensor& x, const at::Tensor& skip) { return (x.relu_() + skip).mean(); },
        {.pop = {"x"}});
  }));

  const auto first_and_last = [](const auto& first, const auto& last) {
    return [=](Pipeline& p) {
      p.add(
          "first",
          [] {
            auto layer = square_layer();
            layer->register_buffer("state", at::ones({kFeatures}));
            return layer;
          },
          first);
      for (int i = 2; i < world().size(); ++i)
        p.add_function("pass", [](const std::vector<at::Tensor>& all) { return all; });
      p.add_function("last", last);
    };
  };
  EXPECT_TRUE(
      refuses_layers("edit a clone", first_and_last(
                                         [](torch::nn::LinearImpl& layer, const at::Tensor& x) {
                                           return std::pair(layer.forward(x), layer.buffers()[0]);
                                         },
                                         [](const at::Tensor& y, const at::Tensor& state) {
                                           return (y + state.mul_(2)).mean();
                                         })));
  EXPECT_TRUE(refuses_layers(
      "paths through earlier stages",
      first_and_last(
          [](torch::nn::LinearImpl& layer, const at::Tensor& x) {
            const at::Tensor z = layer.forward(x);
            return std::pair(z.sin(), z);
          },
          [](const at::Tensor& y, const at::Tensor& z) {
            return torch::autograd::grad({(y * z).sum()}, {z}, {}, true, true)[0].mean();
          })));

  for (const bool freezes : {false, true}) {
    Engine engine = pipeline_engine(tied_around(square_layer), in_stages());
    if (world().rank() == 0) {
      const at::Tensor bias = engine.model()->named_parameters()["ends.bias"];
      freezes ? bias.requires_grad_(false) : bias.detach().zero_();
    }
    EXPECT_TRUE(fails_with(freezes ? "frozen on only some" : "edited differently on the stages",
                           [&] { engine.train_batch(only_inputs(2)); }));
  }
}

TEST(RanksPipelineFaults, CallsThatDoNotFitChangeNothing) {
  Engine engine = pipeline_engine([](Pipeline& p) { add_squares(p, 4); }, in_stages());
  if (world().size() > 1) {
    EXPECT_TRUE(fails_with("its targets would not fit", [&] {
      engine.train_batch({MicroBatch{{samples(4, 0)}}, MicroBatch{{samples(4, world().rank())}}});
    }));
    MicroBatch counted_first{{samples(4, 0)}};
    if (world().rank() == 0) counted_first.count = 4;
    EXPECT_TRUE(fails_with("reads the counts", [&] { engine.train_batch({counted_first}); }));
    Engine replicas = pipeline_engine([](Pipeline& p) { add_squares(p, 1); }, in_stages(1));
    EXPECT_TRUE(fails_with("only some ranks", [&] { replicas.eval_batch({counted_first}); }));
    EXPECT_TRUE(fails_with("pass equally many",
                           [&] { engine.train_batch(only_inputs(1 + world().rank())); }));
  }
  EXPECT_TRUE(fails_with("needs a micro-batch", [&] { engine.train_batch({}); }));
  EXPECT_TRUE(fails_with("use train_batch", [&] { engine.backward(at::ones({})); }));
  std::vector<MicroBatch> batch = only_inputs(2);
  batch[0].count = 4;
  EXPECT_TRUE(fails_with("give none a count", [&] { engine.train_batch(batch); }));
  EXPECT_EQ(
      engine.train_batch(world().rank() == 0 ? only_inputs(2) : std::vector<MicroBatch>(2))->step,
      1);
}

TEST(RanksPipelineFaults, WhatIsDoneBeforeTheEngineCountsOrIsRefused) {
  Engine engine = pipeline_engine(
      [](Pipeline& p) {
        for (int i = 0; i < 4; ++i) p.add(std::to_string(i), square_layer);
        p.set_loss(torch::nn::MSELoss());
        p.set_sample({{samples(4, 1)}, {samples(4, 1)}});
        p.to(at::kDouble);
        p.eval();
        torch::serialize::InputArchive archive;
        EXPECT_TRUE(fails_with("no parameters until", [&] { p.load(archive); }));
        EXPECT_TRUE(fails_with("must be a layer", [&] { p.add_function("lost", square_layer()); }));
      },
      in_stages() + Settings{"pipeline.partition=memory"});
  EXPECT_FALSE(engine.model()->children().front()->is_training());
  EXPECT_FALSE(engine.train_batch({{{samples(4, 1)}, {samples(4, 2)}}})->skipped);
}

TEST(RanksPipelineFaults, EvaluationDrawsFromTheApplicationsSeedAndFillersLeaveNoStatistics) {
  const auto make = [] {
    return pipeline_engine(
        [](Pipeline& p) {
          p.add("norm", [] { return torch::nn::BatchNorm1d(kFeatures); });
          p.add_function("noise", [](const at::Tensor& x) { return at::randn_like(x) + x; });
          add_squares(p, 3);
        },
        in_stages() + Settings{"deepshard.pipeline.deferred_batch_norm=true"});
  };
  const auto loss_after = [&](uint64_t seed) {
    at::manual_seed(1);
    Engine engine = make();
    at::manual_seed(seed);
    return engine.eval_batch(only_inputs(1));
  };
  EXPECT_EQ(loss_after(2), loss_after(2));
  EXPECT_NE(loss_after(2), loss_after(3));

  Engine engine = make();
  engine.train_batch({{{samples(4, 1) + 100}, {}, 0}, {{samples(4, 2)}, {}, 4}});
  if (world().rank() > 0) return;
  EXPECT_TRUE(close(engine.model()->named_buffers()["norm.running_mean"],
                    samples(4, 2).mean(0) * 0.1, 1e-5));
}

TEST(RanksPipelineFaults, VerifyFindsAWrongGradientOnAnyStage) {
  Engine engine = pipeline_engine([](Pipeline& p) { add_squares(p, 4); }, in_stages());
  const auto weights = engine.model()->named_parameters();
  int calls = 0;
  if (weights.contains("square.2.bias"))
    weights["square.2.bias"].register_hook(
        [&](const at::Tensor& gradient) { return gradient * ++calls; });
  EXPECT_TRUE(fails_with("verify: in step 1", [&] { engine.verify_batch(only_inputs(2)); }));
}

TEST(RanksPipelineBalance, FollowsWhatItIsToldOrMeasures) {
  if (world().size() % 2 != 0) GTEST_SKIP();
  const auto first_stage = [](const std::string& setting, std::optional<double> cost = {}) {
    std::vector<torch::nn::Linear> kept;
    Engine engine = pipeline_engine(
        [&](Pipeline& p) {
          p.add("heavy", [&] {
            auto layer = square_layer();
            layer->register_parameter("more", at::zeros({10'000}));
            return kept.emplace_back(layer);
          });
          for (int i = 0; i < 4; ++i)
            p.add(std::to_string(i), square_layer, {.cost = i < 2 ? cost : std::nullopt});
          p.add("wide", square_layer, [](torch::nn::LinearImpl& layer, const at::Tensor& x) {
            return layer.forward(x.repeat({1000, 1})).sin().relu_();
          });
          p.set_loss([](const at::Tensor& x) { return x.mean(); });
          p.set_sample({{samples(4, 1)}});
        },
        in_stages(2) + Settings{setting});
    if (kept.size() == 2) {
      EXPECT_TRUE(fails_with("trial copy", [&] { kept[0]->weight.sum().item(); }));
    }
    EXPECT_FALSE(engine.train_batch(only_inputs(2))->skipped);
    return engine.pipeline_report().stages.front().layers;
  };
  EXPECT_EQ(first_stage("pipeline.partition=uniform"), "heavy to 1");
  EXPECT_EQ(first_stage("pipeline.partition=parameters"), "heavy");
  EXPECT_EQ(first_stage("pipeline.partition=best"), "heavy");
  EXPECT_EQ(first_stage("pipeline.partition=best", 1), "heavy to 0");
  EXPECT_EQ(first_stage("pipeline.partition=memory"), "heavy to 3");
  EXPECT_EQ(first_stage("deepshard.pipeline.balance=[4, 2]"), "heavy to 2");
  EXPECT_TRUE(first_stage("pipeline.partition=time").starts_with("heavy"));
}

}  // namespace
}  // namespace deepshard::testing
