#include <ATen/ATen.h>
#include <deepshard/tests/models/family_run.h>

namespace deepshard::testing {
namespace {

using at::Tensor;
using parallel::MixtureWeights;

constexpr int64_t kExperts = 12;
constexpr double kCoefficient = 0.5;

/// With positive inputs, the last six experts get no token. So on 2 or more ranks, neither does a
/// whole rank.
MixtureWeights lopsided_weights() {
  at::manual_seed(3);
  MixtureWeights weights = MixtureWeights::random(kExperts, kFeatures, 5);
  weights.gate.slice(0, kExperts / 2).sub_(0.2);
  return weights;
}

/// Returns the mean loss and the balancing loss of all tokens, with every expert run on every
/// token.
std::pair<Tensor, Tensor> plain_losses(const MixtureWeights& weights, const Tensor& x) {
  const Tensor probabilities = at::linear(x, weights.gate).softmax(1);
  const auto [chosen, experts] = probabilities.topk(2, 1);
  const Tensor shares =
      at::zeros_like(probabilities).scatter(1, experts, chosen / chosen.sum(1, true));
  const auto halves = at::einsum("tw,eiw->tei", {x, weights.gate_up_proj}).chunk(2, 2);
  const Tensor y =
      at::einsum("tei,ewi,te->tw", {at::silu(halves[0]) * halves[1], weights.down_proj, shares});
  return {y.sub(x).square().mean(),
          shares.gt(0).to(at::kFloat).mean(0).dot(probabilities.mean(0)) * kExperts};
}

struct MixtureRun {
  explicit MixtureRun(const Settings& settings)
      : engine(
            [&](const Mesh& mesh) {
              layer = parallel::MixtureOfExperts(lopsided_weights(), mesh.expert(),
                                                 parallel::MixtureOptions{2, true, kCoefficient});
              layer->to(test_device());
              return layer.ptr();
            },
            config_with(families::in_expert_groups(world().size()) + settings), quiet()) {}

  auto loss() {
    return [this](const Tensor& x) { return layer(x).sub(x).square().mean(); };
  }

  parallel::MixtureOfExperts layer{nullptr};
  Engine engine;
};

TEST(RanksMixture, EqualsTheFormulaThoughRanksAndExpertsGetNoToken) {
  for_each_stage([](const Settings& stage) {
    MixtureRun run(stage);
    const MixtureWeights plain = lopsided_weights();
    const std::array weights{plain.gate, plain.gate_up_proj, plain.down_proj};
    for (const Tensor& weight : weights) weight.requires_grad_();
    for (int step = 1; step <= 3; ++step) {
      // In each micro-batch, one rank has no token.
      std::vector<Tensor> all;
      std::vector<Tensor> own;
      for (int part = 0; part < step * world().size(); ++part) {
        const int rank = part % world().size();
        const bool is_empty = rank == (part / world().size() + step) % std::max(2, world().size());
        all.push_back(
            samples(is_empty && step * world().size() > 1 ? 0 : 3 + part, 10 * step + part).abs());
        if (rank == world().rank()) own.push_back(all.back());
      }
      for (size_t i = 0; own.size() > 1 && i < own.size(); ++i)
        run.engine.measure_expert_load({own[i].size(0)}, run.loss(), own[i]);
      for (const Tensor& x : own)
        run.engine.backward(run.engine.forward(run.loss(), x), {x.size(0)});
      const Update update = *run.engine.flush();

      const auto [loss, balance] = plain_losses(plain, at::cat(all));
      (loss + kCoefficient * balance).backward();
      EXPECT_NEAR(*update.aux_loss, kCoefficient * balance.item<double>(), 1e-5);
      EXPECT_NEAR(update.loss, loss.item<double>() + *update.aux_loss, 1e-5);
      const std::vector<int64_t>& load = update.expert_load.begin()->second;
      EXPECT_EQ(c10::sum_integers(load), 2 * at::cat(all).size(0));
      if (step == 1) {
        EXPECT_EQ(std::count(load.begin() + kExperts / 2, load.end(), 0), kExperts / 2);
      }
      run.engine.with_whole_weights([&] {
        for (size_t i = 0; i < weights.size(); ++i) {
          const Tensor expected =
              weights[i].detach().sub_(std::exchange(weights[i].mutable_grad(), {}));
          EXPECT_TRUE(close(run.layer->parameters()[i],
                            i == 0 ? expected : expected.chunk(world().size())[world().rank()],
                            1e-5))
              << "parameter " << i << " in step " << step;
        }
      });
    }
  });
}

TEST(RanksMixture, AccumulationWithoutTheWholeStepsLoadIsRefused) {
  const Tensor x = samples(4, 1);
  {
    MixtureRun run({"gradient_accumulation_steps=2"});
    run.engine.backward(run.engine.forward(run.loss(), x));
    run.engine.step();
    EXPECT_TRUE(fails_with("measure_expert_load",
                           [&] { run.engine.backward(run.engine.forward(run.loss(), x)); }));
  }
  MixtureRun run({});
  run.engine.measure_expert_load({}, run.loss(), samples(5, 1));
  run.engine.backward(run.engine.forward(run.loss(), x));
  EXPECT_TRUE(fails_with("other micro-batches", [&] { run.engine.step(); }));
}

TEST(RanksMixture, ARankWithoutTokensMayPassATensorThatNeedsNoGradient) {
  if (world().size() == 1) GTEST_SKIP();
  MixtureRun run({"deepshard.router_aux_loss_coef=0"});
  const bool has_tokens = world().rank() == 0;
  const Tensor x = samples(has_tokens ? 5 : 0, 1).to(test_device()).requires_grad_(has_tokens);
  run.engine.backward(run.engine.forward([&] { return run.layer(x).sum(); }));
  EXPECT_FALSE(run.engine.step()->skipped);
  if (!has_tokens) return;
  const Tensor plain = samples(5, 1).requires_grad_();
  parallel::MixtureOfExperts(lopsided_weights())->forward(plain).sum().backward();
  EXPECT_TRUE(close(x.grad(), plain.grad(), 1e-5));
}

TEST(RanksMixture, APenaltyOnDividedExpertsIsRefused) {
  if (world().size() == 1) GTEST_SKIP();
  MixtureRun run({});
  const Tensor loss = run.engine.forward(
      [&](const Tensor& x) { return run.loss()(x) + run.layer->parameters()[2].square().sum(); },
      samples(4, 1));
  EXPECT_TRUE(
      fails_with("experts.down_proj outside its mixture", [&] { run.engine.backward(loss); }));
}

TEST(RanksMixture, MeasuringTheLoadLeavesTheRandomNumbersToTraining) {
  const auto train = [](bool measures) {
    MixtureRun run({});
    at::manual_seed(world().rank());
    const auto noisy = [&](const Tensor& x) { return run.loss()(at::dropout(x, 0.5, true)); };
    if (measures) run.engine.measure_expert_load({}, noisy, samples(9, 1));
    run.engine.backward(run.engine.forward(noisy, samples(9, 1)));
    return *run.engine.step();
  };
  const Update measured = train(true);
  const Update direct = train(false);
  EXPECT_EQ(measured.expert_load, direct.expert_load);
  EXPECT_NEAR(measured.grad_norm, direct.grad_norm, 1e-6);
}

TEST(RanksMixture, RefusesLayersThatDoNotFit) {
  const MixtureWeights weights = MixtureWeights::random(5, 4, 3);
  EXPECT_TRUE(fails_with("top_k is 6", [&] {
    parallel::MixtureOfExperts(weights, Group(), parallel::MixtureOptions{.top_k = 6});
  }));
  EXPECT_TRUE(fails_with("[5, 4, 3]", [&] {
    parallel::MixtureOfExperts(MixtureWeights{weights.gate, weights.down_proj, weights.down_proj});
  }));
  if (world().size() == 1) return;
  EXPECT_TRUE(fails_with("5 experts", [&] { parallel::MixtureOfExperts(weights, world()); }));
  parallel::MixtureOfExperts undivided(lopsided_weights());
  undivided->to(test_device());
  std::string log;
  const Engine engine(undivided, config_with(families::in_expert_groups(world().size())),
                      quiet(&log));
  EXPECT_TRUE(world().rank() > 0 || contains(log, "autoep_size has no effect"));
}

}  // namespace
}  // namespace deepshard::testing
