// The head and cross-entropy that hold a block of logits at a time, against those that hold all.
#include <ATen/ATen.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/usage.h>
#include <deepshard/torch_ext/flop_counter.h>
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

/// Returns the FLOPs of a pass, as a multiple of those of the logits of `rows` rows.
double products_of(const std::function<Tensor()>& loss, int64_t rows) {
  double flops = 0;
  const torch_ext::FlopCounter counter({[](const Tensor&) {}, [&](double more) { flops += more; }});
  loss().backward();
  return flops / static_cast<double>(2 * rows * Predictor::kWords * Predictor::kWidth);
}

TEST(HeadLoss, RunsOnceAndOnlyOnTrainedTokensAlsoInACheckpoint) {
  if (!kernels::fits_head_loss(at::ones({1}), at::ones({1}))) GTEST_SKIP();
  at::manual_seed(1);
  const Predictor model{Group()};
  const Tensor& weight = model.words->weight;
  for (const int64_t trained : {40, 400}) {  // in one block, and in several
    SCOPED_TRACE(trained);
    const Tensor hidden = at::randn({2 * trained, Predictor::kWidth}).requires_grad_();
    const Tensor targets = at::randint(Predictor::kWords, {2 * trained}, at::kLong);
    targets.slice(0, 0, {}, 2).fill_(-100);
    const auto head = [words = model.words.ptr(), targets](const Tensor& x) {
      return words->loss(x.tanh(), targets);
    };
    const auto expected = grad({head(hidden)}, {hidden, weight});
    const kernels::CpuOptionsGuard scope(
        {.matrix_library = MatrixLibrary::automatic, .fused_kernels = true});
    const auto expect = [&](const std::function<Tensor()>& loss, int64_t heads, double products) {
      hidden.mutable_grad() = weight.mutable_grad() = Tensor();
      EXPECT_EQ(products_of(loss, trained), products);
      EXPECT_TRUE(close(hidden.grad(), expected[0] * heads, 1e-5));
      EXPECT_TRUE(close(weight.grad(), expected[1] * heads, 1e-5));
    };
    expect([&] { return head(hidden); }, 1, 3);
    expect([&] { return checkpoint(unchecked_captures(head), hidden); }, 1, 3);
    // Only one of them holds its results until backward.
    expect(
        [&] {
          return checkpoint(unchecked_captures(head), hidden) +
                 checkpoint(unchecked_captures(head), hidden);
        },
        2, trained == 40 ? 7 : 9);
    weight.set_requires_grad(false);
    EXPECT_EQ(products_of([&] { return checkpoint(unchecked_captures(head), hidden); }, trained),
              2);
    weight.set_requires_grad(true);
  }
}

TEST(HeadLoss, ACheckpointMayDifferentiateThroughIt) {
  at::manual_seed(1);
  const auto words = Predictor{Group()}.words.ptr();
  for (const int64_t rows : {40, 400}) {
    const Tensor hidden = at::randn({rows, Predictor::kWidth}).requires_grad_();
    const Tensor targets = at::randint(Predictor::kWords, {rows}, at::kLong);
    const auto adversarial = [words, targets](const Tensor& x) {
      const Tensor probe = x.detach().requires_grad_();
      return words->loss(x + 100 * grad({words->loss(probe, targets)}, {probe})[0], targets);
    };
    const auto expected = grad({adversarial(hidden)}, {hidden, words->weight});
    const kernels::CpuOptionsGuard scope({.fused_kernels = true});
    const auto found =
        grad({checkpoint(unchecked_captures(adversarial), hidden)}, {hidden, words->weight});
    for (const size_t i : {0, 1}) EXPECT_TRUE(close(found[i], expected[i], 1e-4));
  }
}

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
