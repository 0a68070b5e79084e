// A recomputation sees what the forward pass saw and repeats no side effect, or else it fails.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <deepshard/tests/activation/block.h>
#include <deepshard/tests/activation/outcomes.h>
#include <torch/nn/modules/instancenorm.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

BlockHandle new_block() {
  auto block = std::make_shared<NoisyBlock>();
  block->to(test_device());
  return block;
}

struct Observer : NoisyBlock {
  Tensor dispatch(const Tensor& x) {
    const Tensor h = instance(forward(x * average.clone()).view({2, 4, 16})).view({8, 16});
    average.lerp_(h.detach().abs().mean(0), 0.5);
    history.slice(0, 0, 16).add_(average);
    return h * history.slice(0, 0, 16).clone().sin() * at::tensor({2.0F}).to(x.device());
  }

  Tensor average = register_buffer("average", at::ones({16}));
  Tensor history = register_buffer("history", at::zeros({100'000}));
  torch::nn::InstanceNorm1d instance = register_module(
      "instance",
      torch::nn::InstanceNorm1d(torch::nn::InstanceNorm1dOptions(4).track_running_stats(true)));
};

TEST(CheckpointRecomputation, RepeatsNoWriteEvenInAModuleThatItWasNotGiven) {
  EXPECT_TRUE(recompute_changes_nothing<Observer>([](const auto& module, const Caller& call) {
    const auto hidden =
        unchecked_captures([module](const Tensor& x) { return module->dispatch(x); });
    call(hidden, call(hidden, call(hidden, noise({8, 16})))).square().mean().backward();
  }));
}

TEST(CheckpointRecomputation, SeesTheModesFlagsAndStatisticsOfTheForwardPass) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([](const BlockHandle& block, const Caller& call) {
        const Tensor loss = call(block, call(block, noise({8, 16}))).square().mean();
        block->eval();
        block->up->bias.set_requires_grad(false);
        block->up->bias.mutable_grad() = at::zeros_like(block->up->bias);
        loss.backward();
        EXPECT_FALSE(block->drop->is_training());
      }));
}

TEST(CheckpointRecomputation, SeesTheAutocastOfTheForwardPass) {
  const auto cast = [](const BlockHandle& block, const Tensor& x) {
    return block->down(block->up(x).tanh());
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        const at::DeviceType type = test_device().type();
        const Tensor x = block->forward(noise({8, 16}));
        at::autocast::set_autocast_dtype(type, at::kBFloat16);
        at::autocast::set_autocast_enabled(type, true);
        const Tensor y = call(cast, block, call(cast, block, x));
        at::autocast::set_autocast_enabled(type, false);
        at::autocast::clear_cache();
        EXPECT_EQ(y.scalar_type(), at::kBFloat16);
        y.to(at::kFloat).square().mean().backward();
      }));
}

TEST(CheckpointRecomputation, RewindsGeneratorsThatAreNotTheDefault) {
  const auto jitter = [](const BlockHandle& block, const Tensor& x, const at::Generator& random) {
    return block->forward(x) * at::rand({16}, random).to(x.device());
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        const at::Generator random = at::detail::createCPUGenerator(3);
        for (int step = 0; step < 2; ++step) {
          call(jitter, block, call(jitter, block, noise({8, 16}), random), random)
              .square()
              .mean()
              .backward();
        }
      }));
}

TEST(CheckpointRecomputation, RestoresRegisteredState) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([](const BlockHandle& block, const Caller& call) {
        int calls = 0;
        const ReplayedState counter([&] { return [&calls, now = calls] { calls = now; }; });
        const auto counting =
            unchecked_captures([&](const Tensor& x) { return block->forward(x * ++calls); });
        call(counting, call(counting, noise({8, 16}))).square().mean().backward();
        EXPECT_EQ(calls, 2);
      }));
}

TEST(CheckpointRecomputation, SeesWhatWasPutIntoATensorThroughRawMemory) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([](const BlockHandle& block, const Caller& call) {
        std::vector<float> factors(16, 1);
        const auto scaled = unchecked_captures([&](const Tensor& x) {
          return block->forward(x * at::tensor(factors).to(x.device()));
        });
        const Tensor h = call(scaled, noise({8, 16}));
        factors[3] = 5;
        call(scaled, h).square().mean().backward();
      }));
}

TEST(CheckpointRecomputation, SurvivesAHandlerThatCatchesEverything) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        const auto count = unchecked_captures([block](const Tensor& x) {
          Tensor y = x;
          try {
            y = block->forward(x);
          } catch (...) {  // NOLINT(bugprone-empty-catch)
          }
          block->norm->num_batches_tracked.add_(1);
          return y;
        });
        call(count, noise({8, 16})).square().mean().backward();
      }));
}

Verdict backward_refuses(std::string_view part, const Tensor& result) {
  Verdict named = fails_with("checkpoint of the region", [&] { result.sum().backward({}, true); });
  return named ? fails_with(part, [&] { result.sum().backward(); }) : named;
}

template <class Callable, class... Args>
Tensor region(const Callable& callable, const Args&... args) {
  return checkpoint({.name = "the region"}, unchecked_captures(callable), args...);
}

TEST(CheckpointRefusal, RefusesAnotherBranchShapeOrSetting) {
  const Tensor x = noise({4}).requires_grad_();
  int calls = 0;
  const auto first = [&] { return calls++ == 0; };
  EXPECT_TRUE(
      backward_refuses("aten::cos, takes the place of aten::sin",
                       region([&](const Tensor& t) { return first() ? t.sin() : t.cos(); }, x)));
  calls = 0;
  EXPECT_TRUE(backward_refuses(
      "other tensors, shapes or settings",
      region([&](const Tensor& t) { return t.slice(0, first() ? 0 : 1).sin(); }, x)));
  calls = 0;
  EXPECT_TRUE(backward_refuses(
      "other tensors, shapes or settings",
      region([&](const Tensor& a, const Tensor& b) { return (first() ? a : b).sin(); }, x, x * 2)));
  calls = 0;
  EXPECT_TRUE(backward_refuses(
      "saved 1 tensors",
      region([&](const Tensor& t) { return first() ? t.sin().sin() : t.sin(); }, x)));
}

TEST(CheckpointRefusal, RefusesACaptureThatWasReassigned) {
  const BlockHandle block = new_block();
  for (const int64_t rows : {8, 2000}) {
    Tensor h = noise({rows, 16});
    const auto layer = [&] { return block->forward(h); };
    for (int i = 0; i < 2; ++i) h = region(layer);
    EXPECT_TRUE(backward_refuses("that the forward pass did not", h));
  }
}

TEST(CheckpointRefusal, RefusesAModeThatChangedInAModuleThatItWasNotGiven) {
  const BlockHandle block = new_block();
  const Tensor y = region([block](const Tensor& x) { return block->drop(x).sin(); },
                          noise({8}).requires_grad_());
  block->eval();
  EXPECT_TRUE(backward_refuses("aten::dropout", y));
}

TEST(CheckpointRefusal, RefusesEditsInPlace) {
  const BlockHandle block = new_block();
  const Tensor x = noise({8, 16});
  const auto layer = [block](const Tensor& t) { return block->forward(t + 1).exp(); };
  for (const Tensor& edited : {x, block->up->bias, block->down->weight, Tensor()}) {
    const Tensor y = region(layer, x);
    (edited.defined() ? edited : y).detach().add_(1);
    EXPECT_TRUE(backward_refuses("edited in place", y));
  }
  // Plain LibTorch refuses this one too.
  EXPECT_TRUE(backward_refuses(
      "edited in place",
      region([](const Tensor& t) { return t.exp().add_(1); }, x.clone().requires_grad_())));
}

TEST(CheckpointRefusal, RefusesAnEditThroughDataOnTheCpu) {
  const Tensor codebook = at::randn({2048, 16});
  const Tensor x = at::randn({8, 16}).requires_grad_();
  for (const Tensor& edited : {codebook, x}) {
    const Tensor y = region([codebook](const Tensor& t) { return t.mm(codebook.t()).sin(); }, x);
    edited.data().mul_(0.9);
    EXPECT_TRUE(backward_refuses("edited in place", y));
  }
}

TEST(CheckpointRefusal, RefusesABackwardFromATensorThatTheRecomputationAssigned) {
  Tensor extra;
  const Tensor y = region(
      [&](const Tensor& t) {
        extra = t.sum();
        return t.sin();
      },
      noise({4}).requires_grad_());
  y.sum().backward({}, true);
  EXPECT_TRUE(backward_refuses("return it from the region", extra));
}

TEST(CheckpointRefusal, RefusesABackwardInsideTheRegion) {
  EXPECT_TRUE(fails_with("use torch::autograd::grad", [] {
    checkpoint([](const Tensor& t) { t.sin().sum().backward(); }, noise({4}).requires_grad_());
  }));
}

TEST(CheckpointRefusal, NamesTheModuleByDefault) {
  const BlockHandle block = new_block();
  const Tensor y = checkpoint(block, noise({8, 16}));
  block->up->bias.detach().zero_();
  EXPECT_TRUE(fails_with("NoisyBlock", [&] { y.sum().backward(); }));
}

}  // namespace
}  // namespace deepshard::testing
