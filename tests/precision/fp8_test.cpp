
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <deepshard/tests/precision/fp8_reference.h>
#include <deepshard/tests/support/usage.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

Settings in_fp8() { return {"deepshard.fp8.enabled=true", "deepshard.fp8.amax_history_len=8"}; }

std::vector<Tensor> fp8_state(const Engine& engine) {
  std::vector<Tensor> all;
  for (const auto& [name, state] : engine.fp8_scales())
    all.insert(all.end(), {state.scales, state.history});
  return all;
}

torch::nn::Linear seeded_linear(int64_t in, int64_t out) {
  at::manual_seed(2);
  torch::nn::Linear layer(in, out);
  layer->to(test_device());
  return layer;
}

TEST(RanksFp8, EveryFormOfALinearLayerMatchesTheDefinition) {
  using Form = std::function<Tensor(torch::nn::Linear&, const Tensor&)>;
  const std::vector<Form> forms{
      [](auto& layer, const Tensor& x) { return layer(x); },
      [](auto& layer, const Tensor& x) { return layer(x.view({2, 3, 20})).view({6, 7}); },
      [](auto& layer, const Tensor& x) { return at::linear(x, layer->weight, layer->bias); },
      [](auto& layer, const Tensor& x) { return x.mm(layer->weight.t()) + layer->bias; },
      [](auto& layer, const Tensor& x) { return x.matmul(layer->weight.t()).add_(layer->bias); }};
  for (const auto& [name, forward, backward] :
       {std::tuple{"hybrid", kE4m3, kE5m2}, {"e4m3", kE4m3, kE4m3}, {"e5m2", kE5m2, kE5m2}}) {
    for (size_t form = 0; form < forms.size(); ++form) {
      const bool delayed = form % 2 == 0;
      SCOPED_TRACE(fmt::format("{}, form {}", name, form));
      torch::nn::Linear layer = seeded_linear(20, 7);
      Engine engine(layer,
                    config_with(in_fp8() + Settings{"optimizer.params.lr=0.01",
                                                    fmt::format("deepshard.fp8.format={}", name),
                                                    delayed ? "deepshard.fp8.scaling=delayed"
                                                            : "deepshard.fp8.scaling=current"}),
                    quiet());
      std::array<float, 3> amaxes{};
      for (const double size : {1.0, 0.3, 2.0, 1e-3}) {  // no delayed scale fits the last two
        const Tensor x = (at::randn({6, 20}) * size).requires_grad_();
        const Tensor g = at::randn({6, 7}) * size * 1e-6;
        const std::array tensors{x.detach(), layer->weight.detach().cpu(), g};
        std::array<Tensor, 3> seen;
        for (int role = 0; role < 3; ++role) {
          const ByteFormat& format = role == 2 ? backward : forward;
          const auto amax = tensors[role].abs().max().item<float>();
          const bool fits = delayed && amax <= amaxes[role] * 1.001F && amax * 256 >= amaxes[role];
          seen[role] = format.seen(tensors[role], fits ? format.largest / amaxes[role] : 0);
          amaxes[role] = std::max(amaxes[role], amax);
        }
        const Tensor y = engine.forward(forms[form], layer, x);
        EXPECT_TRUE(close(y, seen[0].mm(seen[1].t()) + layer->bias.cpu(), 1e-5));
        engine.backward((y * g.to(test_device())).sum());
        EXPECT_TRUE(close(x.grad(), seen[2].mm(seen[1]), 1e-5));
        EXPECT_TRUE(close(engine.gradient(layer->weight), seen[2].t().mm(seen[0]), 1e-5));
        EXPECT_TRUE(close(engine.gradient(layer->bias), g.sum(0), 1e-5));
        engine.step();
      }
      EXPECT_EQ(engine.fp8_scales().size(), delayed ? 1 : 0);
    }
  }
}

struct FiveLinears : Net {
  explicit FiveLinears(bool recompute = false) : recomputes(recompute) {
    for (int i = 0; i < 5; ++i) {
      layers->push_back(torch::nn::Linear(kFeatures, kFeatures));
      layers->push_back(torch::nn::Tanh());
    }
    layers[2]->parameters().front().set_requires_grad(false);
  }
  Tensor loss(const Tensor& x) override {
    return ((recomputes ? checkpoint(layers, x) : layers->forward(x)).to(at::kFloat) - x)
        .square()
        .mean();
  }

  bool recomputes;
  torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
};

std::shared_ptr<Net> make_five_linears() { return std::make_shared<FiveLinears>(); }

enum class Replay { none, region, scope_in_region };

/// Each step's loss, and at the end the gradients, scales and histories.
std::vector<Tensor> five_linears_after(int steps, const Settings& settings, Replay replay) {
  Trainee run([&] { return std::make_shared<FiveLinears>(replay == Replay::region); },
              adamw() + in_fp8() + settings);
  const auto in_scope = [&](const Tensor& x) { return run.engine.forward(&Net::loss, run.net, x); };
  std::vector<Tensor> traces;
  for (int step = 1; step <= steps; ++step) {
    const Tensor x = samples(16, step * 10 + world().rank()).to(test_device()) * (1 + step % 3);
    const Tensor loss = replay == Replay::scope_in_region
                            ? checkpoint(unchecked_captures(in_scope), x)
                            : in_scope(x);
    run.engine.backward(loss);
    traces.push_back(loss.detach());
    for (const Tensor& weight : run.net->parameters()) {
      if (step == steps && weight.requires_grad()) traces.push_back(run.engine.gradient(weight));
    }
    run.engine.step();
  }
  EXPECT_EQ(run.engine.fp8_scales().size(), 5);
  for (const auto& [name, state] : run.engine.fp8_scales())
    EXPECT_EQ(state.history.count_nonzero().item<int64_t>(), 3 * std::min(steps, 8)) << name;
  std::ranges::copy(fp8_state(run.engine), std::back_inserter(traces));
  return traces;
}

TEST(Fp8, ARegionOfFiveLinearsChangesNoBit) {
  for (const Settings& variant : std::vector<Settings>{
           {},
           {R"(torch_autocast={"enabled": true, "dtype": "bfloat16"})"},
           {"bf16.enabled=true", "deepshard.selective_recompute=true"},
           {R"(fp16={"enabled": true, "initial_scale_power": 4, "loss_scale_window": 9})"}}) {
    SCOPED_TRACE(fmt::format("{}", variant));
    const std::vector<Tensor> expected = five_linears_after(50, variant, Replay::none);
    EXPECT_LT(expected[47].item<double>(), expected[2].item<double>());
    EXPECT_TRUE(identical(five_linears_after(50, variant, Replay::region), expected));
    EXPECT_TRUE(identical(five_linears_after(50, variant, Replay::scope_in_region), expected));
  }
}

TEST(RanksFp8, NeitherTheStageNorRecomputationChangesABit) {
  const Settings base{R"(torch_autocast={"enabled": true, "dtype": "bfloat16"})"};
  std::vector<Tensor> expected = five_linears_after(3, base, Replay::none);
  for_each_stage([&](const Settings& stage) {
    // In a ring, the order of three terms or more depends on the stage's buckets.
    if (!sums_in_rank_order() && world().size() > 2)
      expected = five_linears_after(3, base + stage, Replay::none);
    EXPECT_TRUE(identical(five_linears_after(3, base + stage, Replay::region), expected));
  });
}

TEST(RanksFp8, TheHistoryHasTheLargestMagnitudeOfAllRanksAndMicroBatches) {
  torch::nn::Linear layer = seeded_linear(4, 4);
  Engine engine(layer, config_with(in_fp8() + Settings{"gradient_accumulation_steps=2"}), quiet());
  const auto loss_of = [&](const Tensor& x) {
    return layer(x).sum() * (world().size() - world().rank());
  };
  for (const double size : {-3.0, 1.0}) {
    engine.backward(engine.forward(loss_of, at::full({2, 4}, size * (world().rank() + 1))));
    const at::NoGradGuard evaluating;
    engine.forward(loss_of, at::full({2, 4}, 1000.0));
    engine.step();
  }
  const Fp8Scales state = engine.fp8_scales().at("weight");
  EXPECT_EQ(state.history[0][0].item<float>(), 3 * world().size());
  EXPECT_EQ(state.history[2][0].item<float>(), world().size());
  EXPECT_EQ(state.history.count_nonzero().item<int64_t>(), 3);
  EXPECT_EQ(state.scales[0].item<float>(), 448.0F / static_cast<float>(3 * world().size()));
}

TEST(RanksFp8, AnOverflowThatTheCastWouldHideSkipsTheStep) {
  for (const bool in_gradient : {false, true}) {
    torch::nn::Linear layer = seeded_linear(4, 4);
    layer->bias.set_requires_grad(false);  // its gradient would show it
    Engine engine(
        layer,
        config_with(
            in_fp8() +
            Settings{"deepshard.fp8.format=e4m3",
                     R"(fp16={"enabled": true, "initial_scale_power": 4, "hysteresis": 1})"}),
        quiet());
    const auto step = [&](double poison) {
      const Tensor odd = at::ones({2, 4});
      if (world().rank() + 1 == world().size()) odd[1][2] = poison;
      const Tensor y = engine
                           .forward(&torch::nn::LinearImpl::forward, layer.ptr(),
                                    in_gradient ? at::ones({2, 4}) : odd)
                           .to(at::kFloat);
      engine.backward(in_gradient ? (y * odd.to(test_device())).mean() : y.mean());
      return *engine.step();
    };
    EXPECT_FALSE(step(1).skipped);
    EXPECT_TRUE(step(INFINITY).skipped);
    EXPECT_TRUE(step(NAN).skipped);
    const Update after = step(1);
    EXPECT_FALSE(after.skipped);
    EXPECT_EQ(after.loss_scale, 4);
    // The loss scale has changed, but the history does not show it.
    EXPECT_EQ(engine.fp8_scales().at("weight").scales[2].item<float>(), 448 * 8);
  }
}

TEST(Fp8, SavedInputsTakeOneByteForEachElement) {
  constexpr int64_t kElements = int64_t{1024} * 64;
  const auto held = [](const Settings& settings) {
    const auto chain = std::make_shared<torch::nn::SequentialImpl>();
    for (int i = 0; i < 6; ++i) chain->push_back(torch::nn::Linear(64, 64));
    Engine engine(chain, config_with(settings), quiet());
    const int64_t before = take_device_usage().live;
    const Tensor loss = engine.forward([&](const Tensor& x) { return chain->forward(x + 1).sum(); },
                                       at::ones({1024, 64}));
    return take_device_usage().live - before;
  };
  held({"bf16.enabled=true"});  // a thread's first matmul allocates its scratch memory
  EXPECT_EQ(held({"bf16.enabled=true"}), 6 * kElements * 2);
  EXPECT_EQ(held(in_fp8() + Settings{"bf16.enabled=true"}), 6 * kElements);
  EXPECT_EQ(held(in_fp8()), 6 * kElements);
}

TEST(RanksFp8, ExcludedLayersKeepTheirPrecisionAndTheLogReportsWhatRuns) {
  const auto trained = [](const Settings& settings, std::string* log) {
    Trainee run(make_five_linears, settings, 0, quiet(log));
    run.train(1, 1);
    return std::pair(run.weights(), run.engine.fp8_scales().size());
  };
  std::string log;
  EXPECT_EQ(
      trained(in_fp8() + Settings{R"(deepshard.fp8.exclude=["layers.0.*", "*8.weight"])"}, &log)
          .second,
      3);
  EXPECT_TRUE(identical(trained(in_fp8() + Settings{R"(deepshard.fp8.exclude=["*"])"}, &log).first,
                        trained({}, nullptr).first));
  EXPECT_TRUE(fails_with("deepshard.fp8.exclude: \"head\" matches no parameter", [&] {
    trained(in_fp8() + Settings{R"(deepshard.fp8.exclude=["head"])"}, nullptr);
  }));
  if (world().rank() != 0) return;
  EXPECT_TRUE(contains(log, "3 layers multiply in FP8"));
  EXPECT_TRUE(contains(log, "warning: deepshard.fp8.enabled has had no effect"));
}

TEST(Fp8, FrozenViewsOfOneStorageAreLayersOfTheirOwn) {
  const Tensor both = at::randn({2, 8, 8});
  const auto model = std::make_shared<torch::nn::Module>();
  const Tensor a = model->register_parameter("a", both[0], false);
  const Tensor b = model->register_parameter("b", both[1], false);
  model->register_parameter("trained", at::ones({1}));
  const Tensor x = at::randn({4, 8});
  for (const std::string excluded : {"a", "b"}) {
    Engine engine(
        model,
        config_with(in_fp8() + Settings{fmt::format(R"(deepshard.fp8.exclude=["{}"])", excluded)}),
        quiet());
    const auto is_exact = [&](const Tensor& weight) {
      return close(engine.forward([&] { return x.mm(weight.t()); }), x.mm(weight.t()), 1e-5);
    };
    EXPECT_TRUE(is_exact(excluded == "a" ? a : b));
    EXPECT_FALSE(is_exact(excluded == "a" ? b : a));
  }
}

TEST(Fp8, ItActsOnlyInsideForwardAndRefusesADoubleBackward) {
  torch::nn::Linear layer = seeded_linear(8, 8);
  Engine engine(layer, config_with(in_fp8()), quiet());
  const Tensor x = at::randn({4, 8}).requires_grad_();
  const Tensor exact = x.mm(layer->weight.t().clone()) + layer->bias;
  EXPECT_TRUE(close(layer(x), exact, 1e-6));
  const Tensor y = engine.forward(layer, x);
  EXPECT_FALSE(close(y, exact, 1e-3));
  EXPECT_TRUE(fails_with("deepshard.fp8.exclude",
                         [&] { y.sum().backward({}, true, /*create_graph=*/true, {{x}}); }));
  EXPECT_TRUE(fails_with("cannot be multiplied", [&] { engine.forward(layer, at::ones({4, 5})); }));
  EXPECT_EQ(engine.forward(layer, at::ones({0, 8})).size(0), 0);
}

TEST(RanksFp8, AResumeContinuesBitForBitAndVerifyChangesNothing) {
  const Settings settings =
      adamw() + in_fp8() +
      Settings{"gradient_accumulation_steps=2",
               R"(fp16={"enabled": true, "initial_scale_power": 4, "loss_scale_window": 2})"};
  const SharedScratch scratch;
  Trainee whole(make_five_linears, settings + stage_three());
  whole.train(1, 3, 0.1);
  whole.save(scratch / "run");
  const std::vector<Tensor> saved = fp8_state(whole.engine);
  const std::vector<double> expected = whole.train(4, 6, 0.1);

  Trainee resumed(make_five_linears, settings + stage_three(), 7);
  resumed.engine.load(scratch / "run");
  EXPECT_EQ(resumed.train(4, 6, 0.1), expected);
  EXPECT_TRUE(identical(fp8_state(resumed.engine), fp8_state(whole.engine)));

  Trainee other(make_five_linears,
                settings + Settings{"deepshard.fp8.amax_history_len=2", "deepshard.fp8.margin=1"});
  other.engine.load(scratch / "run");
  EXPECT_TRUE(identical(fp8_state(other.engine)[1], saved[1].narrow(1, 0, 2)));
  other.engine.load(scratch / "run", {.weights_only = true});
  EXPECT_TRUE(other.engine.fp8_scales().empty());

  for_each_stage([&](const Settings& stage) {
    const auto outcome = [&](bool verified) {
      Trainee run([] { return std::make_shared<FiveLinears>(true); }, adamw() + in_fp8() + stage);
      for (int step = 0; step < 2; ++step) {
        const Tensor x = samples(16, step * 10 + world().rank());
        verified ? run.engine.verify(&Net::loss, run.net, x)
                 : run.engine.backward(run.engine.forward(&Net::loss, run.net, x));
        run.engine.step();
      }
      return run.weights();
    };
    EXPECT_TRUE(identical(outcome(true), outcome(false)));
  });
}

TEST(RanksFp8, APipelineHasTheScalesOfOneProcessAndResumesAtAnotherDepth) {
  const auto add_layers = [](Pipeline& layers) {
    for (const char* name : {"tied", "a", "b", "tied"})
      layers.add(
          name, [] { return torch::nn::Linear(kFeatures, kFeatures); },
          [](torch::nn::LinearImpl& layer, const Tensor& x) { return layer.forward(x).tanh(); });
    layers.set_loss([](const Tensor& y, const Tensor& x) { return (y - x).square().mean(); });
  };
  const auto engine_of = [&](const Settings& settings) {
    at::manual_seed(1);
    return pipeline_engine(add_layers, in_fp8() + Settings{"optimizer.params.lr=0"} + settings);
  };
  const auto train = [](Engine& engine, int step) {
    std::vector<MicroBatch> batch(3);
    for (int i = 0; i < 3; ++i)
      batch[i] = {{samples(8, 10 * step + i)}, {samples(8, 10 * step + i)}};
    return *(step == 0 ? engine.verify_batch(batch) : engine.train_batch(batch));
  };
  const SharedScratch scratch;
  Engine flat = engine_of({});
  Engine deep = engine_of(in_stages() + Settings{"deepshard.pipeline.checkpoint=except_last"});
  for (int step = 0; step < 3; ++step) {
    const Update expected = train(flat, step);
    const Update ours = train(deep, step);
    EXPECT_NEAR(ours.loss, expected.loss, 1e-6);
    EXPECT_NEAR(ours.grad_norm, expected.grad_norm, 1e-5 * expected.grad_norm);
  }
  EXPECT_FALSE(deep.fp8_scales().empty());
  for (const auto& [name, state] : deep.fp8_scales())
    EXPECT_TRUE(identical(state.history, flat.fp8_scales().at(name).history));
  deep.save(scratch / "run");
  deep.wait_for_save();
  Engine resumed = engine_of({});
  resumed.load(scratch / "run");
  EXPECT_TRUE(identical(fp8_state(resumed), fp8_state(flat)));
}

}  // namespace
}  // namespace deepshard::testing
