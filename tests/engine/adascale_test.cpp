
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

namespace deepshard::testing {
namespace {

Settings adascale(int64_t accumulation) {
  return {"deepshard.adascale.enabled=true",
          fmt::format("gradient_accumulation_steps={}", accumulation)};
}

/// Its gradient is its input.
struct Slope {
  explicit Slope(const Settings& settings, const Options& options = quiet())
      : engine(made(), config_with(settings), options) {}

  std::shared_ptr<torch::nn::Module> made() {
    auto module = std::make_shared<torch::nn::Module>();
    weight = module->register_parameter("w", at::zeros({2}, test_device()));
    return module;
  }
  Update update(const std::vector<std::vector<float>>& gradients) {
    for (const std::vector<float>& gradient : gradients) {
      engine.backward(engine.forward([&](const at::Tensor& x) { return (weight * x).sum(); },
                                     at::tensor(gradient)));
      engine.step(false);
    }
    return *engine.flush();
  }

  at::Tensor weight;
  Engine engine;
};

TEST(AdaScale, TheGainMatchesValuesWorkedOutByHand) {
  // L = 5 and G = 4, so the variance is 2, the square 3, and the gain 5 / 4.
  Slope run(adascale(2) + Settings{"deepshard.adascale.smoothing=0.5"});
  const Update first = run.update({{2, 1}, {2, -1}});
  EXPECT_DOUBLE_EQ(first.gain.value_or(0), 1.25);
  EXPECT_DOUBLE_EQ(first.lr, 1.25);
  EXPECT_TRUE(close(run.weight, at::tensor({-2.5F, 0.0F}), 1e-7));
  // L = 1 and G = 0 give 2 and 0. The estimates were 1 and 1.5, and are now 1.5 and 0.75.
  EXPECT_DOUBLE_EQ(run.update({{1, 0}, {-1, 0}}).gain.value_or(0), 1.5);
  EXPECT_TRUE(run.update({{INFINITY, 0}, {1, 0}}).skipped);
  // 0 and 1 make them 0.75 and 0.875.
  EXPECT_DOUBLE_EQ(run.update({{1, 0}, {1, 0}}).gain.value_or(0), 1.3);

  // With a scale of 8, the variance is 8.
  EXPECT_DOUBLE_EQ(Slope(adascale(2) + Settings{"deepshard.adascale.scale=8"})
                       .update({{2, 1}, {2, -1}})
                       .gain.value_or(0),
                   11.0 / 4);
  // A window of two, where four are usual.
  EXPECT_DOUBLE_EQ(Slope(adascale(4)).update({{2, 1}, {2, -1}}).gain.value_or(0), 1.25);
  EXPECT_EQ(Slope(adascale(4)).update({{2, 1}}).gain, 1);
}

TEST(AdaScale, ASpikeCountsOnlyAsFarAsItIsClipped) {
  Slope run(adascale(2) + Settings{"gradient_clipping=2"});
  for (int i = 0; i < 20; ++i) run.update({{2, 1}, {2, -1}});
  run.update({{2000, 0}, {2, -1}});
  EXPECT_LT(run.update({{2, 1}, {2, -1}}).gain.value_or(9), 1.35);
}

TEST(RanksAdaScale, IdenticalGradientsGainNothingHoweverSmall) {
  for (const float size : {0.0F, 1e-7F, 0.3F, 1e6F})
    EXPECT_NEAR(Slope(adascale(2)).update({{size, -size}, {size, -size}}).gain.value_or(0), 1,
                1e-6);
}

TEST(AdaScale, TheScheduleAdvancesByTheGainAlsoForTheApplicationsOptimizer) {
  Options options = quiet();
  options.schedule = [](int64_t update) { return static_cast<double>(update); };
  Slope run(adascale(2), options);
  for (const double position : {1, 2, 3, 4, 6, 7})
    EXPECT_NEAR(run.update({{2, 1}, {2, -1}}).lr, 1.25 * position, 1e-9);

  options = quiet();
  options.optimizer = [](const NamedTensors& tensors) {
    return std::make_shared<torch::optim::SGD>(tensors.values(), 0.5);
  };
  Slope own(adascale(2) + Settings{"optimizer=null"}, options);
  for (int i = 0; i < 2; ++i) own.update({{2, 1}, {2, -1}});
  EXPECT_TRUE(close(own.weight, at::tensor({-2.5F, 0.0F}), 1e-7));
  EXPECT_EQ(own.engine.optimizer()->param_groups()[0].options().get_lr(), 0.5);

  own.engine.backward(own.weight.sum());
  EXPECT_TRUE(fails_with("add up the losses", [&] { own.engine.backward(own.weight.sum()); }));
}

/// From each micro-batch's full gradient, in one plain process.
struct PlainGain {
  void add(const torch::nn::Module& model, const at::Tensor& loss, double count) {
    std::vector<at::Tensor> weights;
    for (const at::Tensor& weight : model.parameters()) {
      const auto is_tied = [&](const at::Tensor& other) { return other.is_same(weight); };
      if (weight.requires_grad() && std::ranges::none_of(weights, is_tied))
        weights.push_back(weight);
    }
    std::vector<at::Tensor> parts = torch::autograd::grad({loss}, weights, {}, false, false, true);
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] =
          (parts[i].defined() ? parts[i] : at::zeros_like(weights[i])).flatten().to(at::kDouble);
    gradients.push_back(at::cat(parts));
    counts.push_back(count);
  }
  double gain() const {
    const at::Tensor all = at::stack(gradients);
    const at::Tensor shares = at::tensor(counts).div(at::tensor(counts).sum()).unsqueeze(1);
    const at::Tensor mean = (all * shares).sum(0);
    const auto n = static_cast<double>(counts.size());
    const double noise = ((all - mean).square() * shares).sum().item<double>() / (n - 1);
    const double signal = std::max(0.0, mean.square().sum().item<double>() - noise);
    return (n * noise + signal) / (noise + signal);
  }

  std::vector<at::Tensor> gradients;
  std::vector<double> counts;
};

TEST(RanksAdaScale, TheGainIsThatOfPlainGradientsAtEveryStage) {
  for (const NetMaker& make :
       {NetMaker(make_tied), NetMaker(make_odd_sizes), NetMaker(make_stateful)}) {
    for_each_stage([&](const Settings& stage) {
      Trainee run(make, adascale(3) + stage);
      const auto twin = (at::manual_seed(0), make());
      PlainGain plain;
      StepResult update;
      for (int micro = 0; micro < 3; ++micro) {
        for (int rank = 0; rank < world().size(); ++rank) {
          const int64_t size = 2 + micro + rank;
          const at::Tensor x = samples(size, 10 * micro + rank) + 1;
          plain.add(*twin, twin->loss(x), static_cast<double>(size));
          if (rank == world().rank()) run.engine.verify({size}, &Net::loss, run.net, x);
        }
        update = run.engine.step();
      }
      EXPECT_GT(plain.gain(), 1.001);
      EXPECT_NEAR(update->gain.value_or(0), plain.gain(), 1e-3 * plain.gain());
    });
  }
}

TEST(RanksAdaScale, PipelinesAndTensorGroupsCountEachParameterOnce) {
  const Chained model = normed_chain();
  PipelineTwins twins(model, adascale(3) + in_replicated_stages() + stage_three());
  PlainGain plain;
  const auto batch =
      twins.draw({4, 4, 4}, [&](const at::Tensor& loss) { plain.add(*twins.twin, loss, 1); }).first;
  EXPECT_NEAR(twins.engine.verify_batch(batch)->gain.value_or(0), plain.gain(),
              1e-3 * plain.gain());

  at::manual_seed(1);
  torch::nn::Linear whole(kFeatures, 12);
  std::shared_ptr<parallel::RowLinearImpl> split;
  Engine engine(
      [&](const Mesh& mesh) {
        const Group ranks = kFeatures % world().size() == 0 ? mesh.tensor() : Group();
        split = std::make_shared<parallel::RowLinearImpl>(whole, ranks, parallel::RowOptions{true});
        split->to(test_device());
        return split;
      },
      config_with(adascale(2) +
                  Settings{fmt::format("tensor_parallel.autotp_size={}", world().size()),
                           R"(fp16={"enabled": true, "loss_scale": 64})"}),
      quiet());
  plain = {};
  for (int micro = 0; micro < 2; ++micro) {
    const at::Tensor x = samples(8, micro) + 1;
    plain.add(*whole, whole(x).square().mean(), 1);
    engine.backward(engine.forward(
        [&](const at::Tensor& in) { return split->forward(in).square().mean(); }, x));
    if (const StepResult update = engine.step()) {
      EXPECT_NEAR(update->gain.value_or(0), plain.gain(), 3e-3);
    }
  }
}

TEST(RanksAdaScale, AResumeKeepsTheEstimatesAndTheSchedulesPlace) {
  const Settings settings =
      adamw() + adascale(2) +
      Settings{"scheduler.type=WarmupDecayLR", "scheduler.params.warmup_num_steps=2",
               fmt::format("scheduler.params.total_num_steps={}", 7 * world().size())};
  const SharedScratch scratch;
  std::string log;
  Trainee whole(make_mlp, settings, 0, quiet(&log));
  whole.train(1, 2);
  whole.save(scratch / "run");
  Trainee resumed(make_mlp, settings, 5);
  resumed.engine.load(scratch / "run");
  EXPECT_EQ(resumed.train(3, 7), whole.train(3, 7));
  EXPECT_TRUE(world().rank() != 0 || contains(log, "has reached the schedule's total_num_steps"));
}

}  // namespace
}  // namespace deepshard::testing
