#include <deepshard/deepshard.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/tests/support/expect.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

struct Block : nn::Module {
  Tensor forward(const Tensor& x, const std::vector<Tensor>& skips) {
    Tensor h = down(drop(norm(up(x)).tanh()));
    for (const Tensor& skip : skips) h = h * skip.cos();
    return h;
  }

  nn::Linear up = register_module("up", nn::Linear(16, 128));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(128));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.3));
  nn::Linear down = register_module("down", nn::Linear(128, 16));
};

using Call =
    std::function<Tensor(const std::shared_ptr<Block>&, const Tensor&, const std::vector<Tensor>&)>;

Tensor direct(const std::shared_ptr<Block>& block, const Tensor& x,
              const std::vector<Tensor>& skips) {
  return block->forward(x, skips);
}

Tensor recomputed(const std::shared_ptr<Block>& block, const Tensor& x,
                  const std::vector<Tensor>& skips) {
  return checkpoint(block, x, skips);
}

/// The loss, the gradients, the buffers and the next random draw.
std::vector<Tensor> outcome(const Call& call,
                            const std::function<void(Block&, const Tensor&)>& finish) {
  at::manual_seed(1);
  const auto block = std::make_shared<Block>();
  Tensor h = at::randn({8, 16});  // needs no gradient
  std::vector<Tensor> skips;
  for (int layer = 0; layer < 3; ++layer) skips.push_back(h = call(block, h, skips));
  std::vector<Tensor> results{h.square().mean()};
  finish(*block, results[0]);
  for (const Tensor& weight : block->parameters()) results.push_back(weight.grad());
  for (const Tensor& buffer : block->buffers()) results.push_back(buffer);
  results.push_back(at::rand({4}));
  return results;
}

void expect_no_difference(const Call& call,
                          const std::function<void(Block&, const Tensor&)>& finish) {
  const auto expected = outcome(direct, finish);
  const auto actual = outcome(call, finish);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(identical(actual[i], expected[i])) << i;
}

void backward(Block& /*block*/, const Tensor& loss) { loss.backward(); }

TEST(Checkpoint, ChangesNoGradientBufferOrRandomDraw) {
  expect_no_difference(recomputed, backward);
}

TEST(Checkpoint, TakesFunctionsMembersAndNests) {
  expect_no_difference(
      [](auto block, auto x, auto skips) { return checkpoint(direct, block, x, skips); }, backward);
  expect_no_difference(
      [](auto block, auto x, auto skips) { return checkpoint(&Block::forward, block, x, skips); },
      backward);
  expect_no_difference(
      [](auto block, auto x, auto skips) { return checkpoint(recomputed, block, x, skips); },
      backward);
}

TEST(Checkpoint, AllowsASecondBackwardAndADoubleOne) {
  expect_no_difference(recomputed, [](Block&, const Tensor& loss) {
    loss.backward({}, true);
    loss.backward();
  });
  expect_no_difference(recomputed, [](Block& block, const Tensor& loss) {
    (loss + torch::autograd::grad({loss}, {block.up->weight}, {}, true, true)[0].square().sum())
        .backward();
  });
}

TEST(Checkpoint, ReplaysInTheModeOfTheFirstPass) {
  expect_no_difference(recomputed, [](Block& block, const Tensor& loss) {
    block.eval();
    loss.backward();
    EXPECT_FALSE(block.drop->is_training());
  });
}

TEST(Checkpoint, RefusesEditsThatWouldChangeTheReplay) {
  const auto block = std::make_shared<Block>();
  const Tensor x = at::randn({8, 16});
  for (const Tensor& edited : {x, block->up->bias}) {
    const Tensor loss = recomputed(block, x, {}).sum();
    edited.detach().add_(1);
    EXPECT_TRUE(fails_with("edited in place", [&] { loss.backward(); }));
  }
  EXPECT_TRUE(fails_with("edited in place",
                         [&] { checkpoint([](const Tensor& t) { return t.relu_(); }, x); }));
}

TEST(Checkpoint, RefusesAReplayThatTakesAnotherPath) {
  int calls = 0;
  const Tensor y = checkpoint(
      unchecked_captures([&](const Tensor& t) { return calls++ == 0 ? t.sin().sin() : t.sin(); }),
      at::ones({3}).requires_grad_());
  EXPECT_TRUE(fails_with("same path", [&] { y.sum().backward(); }));
}

TEST(Checkpoint, KeepsOnlyItsArguments) {
  const device::TuningScope scope({.caching_allocator = true});
  const auto block = std::make_shared<Block>();
  const Tensor x = at::randn({1024, 16});
  const auto live = [] { return device::cpu::tensor_arena().take_usage().live; };
  const auto held_by = [&](const Call& call) {
    const size_t before = live();
    Tensor h = x;
    for (int layer = 0; layer < 8; ++layer) h = call(block, h, {});
    return live() - before;
  };
  const size_t start = live();
  EXPECT_EQ(held_by(recomputed), 8 * x.nbytes());
  EXPECT_GT(held_by(direct), 200 * x.nbytes());
  EXPECT_EQ(live(), start);
}

}  // namespace
}  // namespace deepshard::testing
