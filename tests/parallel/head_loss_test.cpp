// The head and cross-entropy that hold a block of logits at a time, against those that hold all.
#include <ATen/ATen.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/usage.h>
#include <torch/csrc/autograd/autograd.h>

namespace deepshard::testing {
namespace {

using at::Tensor;
using torch::autograd::grad;

TEST(RanksHeadLoss, BlocksOfAnySizeGiveThePlainLossAndGradients) {
  at::manual_seed(1);
  const Tensor hidden = at::randn({70, 24}).requires_grad_();
  const Tensor weight = (at::randn({101, 24}) / 3).requires_grad_();
  const Tensor targets = at::randint(101, {70}, at::kLong);
  const Tensor ignored = at::rand({70}) < 0.2;
  const Tensor plain = at::cross_entropy_loss(
      at::linear(hidden, weight), targets.masked_fill(ignored, -100), {}, at::Reduction::Sum);
  const auto expected = grad({plain * 3}, {hidden, weight}, {}, true, true);
  const auto second = grad({expected[0].square().sum()}, {hidden, weight});

  const at::Device where = test_device();
  const kernels::Head head{hidden.to(where), weight.to(where), 101, targets.to(where),
                           ignored.to(where)};
  if (!kernels::fits_head_loss(head.hidden, head.weight)) GTEST_SKIP();
  for (const std::optional<int64_t> rows : {std::optional<int64_t>(), {1}, {16}, {69}, {70}}) {
    SCOPED_TRACE(rows.value_or(0));
    const Tensor loss = kernels::head_loss(head, rows);
    EXPECT_TRUE(close(loss, plain, 1e-6));
    const auto twice = grad({loss * 3}, {hidden, weight}, {}, true, true);
    for (const auto& found : {grad({loss * 3}, {hidden, weight}, {}, true), twice}) {
      for (const size_t i : {0, 1}) EXPECT_TRUE(close(found[i], expected[i], 1e-5));
    }
    EXPECT_TRUE(close(grad({twice[0].square().sum()}, {weight}, {}, true)[0], second[1], 1e-4));
    EXPECT_TRUE(close(grad({loss * 3}, {weight})[0], expected[1], 1e-5));

    kernels::Head idle = head;
    idle.ignored = at::ones_like(head.ignored);
    for (const bool again : {false, true}) {
      const Tensor none = grad({kernels::head_loss(idle, rows) / 0}, {weight}, {}, again, again)[0];
      EXPECT_TRUE(identical(none, at::zeros_like(weight)));
    }

    const Tensor rounded = [&] {
      const precision::AutocastGuard autocast(at::kBFloat16, where);
      return kernels::head_loss(head, rows);
    }();
    EXPECT_TRUE(close(rounded, plain, 2e-3));
    EXPECT_TRUE(close(grad({rounded * 3}, {weight})[0], expected[1], 2e-2));
  }
}

TEST(HeadLoss, ASoftCapAppliesInsideEachBlock) {
  at::manual_seed(1);
  const Tensor hidden = at::randn({70, 24}).requires_grad_();
  const Tensor weight = at::randn({101, 24}).requires_grad_();
  const Tensor targets = at::randint(101, {70}, at::kLong);
  const Tensor plain = at::cross_entropy_loss((at::linear(hidden, weight) / 3).tanh() * 3, targets,
                                              {}, at::Reduction::Sum);
  const auto expected = grad({plain}, {hidden, weight});
  for (const std::optional<int64_t> rows : {std::optional<int64_t>(), {16}}) {
    for (const bool differentiable : {false, true}) {
      const Tensor loss = kernels::head_loss({hidden, weight, 101, targets, targets < 0, 3}, rows);
      EXPECT_TRUE(close(loss, plain, 1e-6));
      const auto found = grad({loss}, {hidden, weight}, {}, differentiable, differentiable);
      for (const size_t i : {0, 1}) EXPECT_TRUE(close(found[i], expected[i], 1e-5));
    }
  }
}

struct Predictor : torch::nn::Module {
  static constexpr int64_t kWords = 30'000;
  static constexpr int64_t kWidth = 8;

  explicit Predictor(const Group& group)
      : words(register_module("words", parallel::Vocabulary(at::randn({kWords, kWidth}), group))) {}
  Tensor forward(const Tensor& ids) { return words->loss(words->forward(ids).tanh(), ids.roll(1)); }

  parallel::Vocabulary words;
};

/// One rank's rows make many blocks, and the others' only one.
TEST(RanksHeadLoss, HoldsFewLogitsAndTrainsAsThePlainHeadDoes) {
  if (!test_device().is_cpu() || world().size() > 2) GTEST_SKIP();
  if (!kernels::fits_head_loss(at::ones({1}), at::ones({1}))) GTEST_SKIP();
  const int64_t rows = world().rank() == 0 ? 1400 : 50;
  for (const Settings& stage : {Settings{"zero_optimization.stage=2"}, stage_three()}) {
    std::array<Tensor, 2> weights;
    std::array<int64_t, 2> peaks{};
    for (const size_t fused : {0, 1}) {
      at::manual_seed(1);
      const auto model = std::make_shared<Predictor>(Group());
      Engine engine(
          model,
          config_with(stage + Settings{fmt::format("deepshard.cpu.fused_kernels={}", fused)}),
          quiet());
      take_device_usage();
      for (int step = 0; step < 2; ++step) {
        engine.backward(engine.forward(&Predictor::forward, model,
                                       at::randint(Predictor::kWords, {rows}, at::kLong)));
        engine.step();
      }
      peaks[fused] = take_device_usage().peak;
      engine.with_whole_weights([&] { weights[fused] = model->words->weight.detach().clone(); });
    }
    EXPECT_TRUE(close(weights[1], weights[0], 1e-6));
    if (world().rank() > 0) continue;
    const int64_t logits = 4 * rows * Predictor::kWords;
    EXPECT_GT(peaks[0], 2 * logits);
    EXPECT_LT(peaks[1], logits / 3);
  }
}

}  // namespace
}  // namespace deepshard::testing
