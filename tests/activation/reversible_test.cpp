#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/tests/activation/outcomes.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <deepshard/tests/support/usage.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

/// With random draws and running statistics.
struct Branch : torch::nn::Module {
  Branch(int64_t in, int64_t out)
      : up(register_module("up", torch::nn::Linear(torch::nn::LinearOptions(in, 32).bias(false)))),
        down(register_module("down", torch::nn::Linear(32, out))) {}
  Tensor forward(const Tensor& x) {
    ++runs;
    return down(at::dropout(at::gelu(norm(up(x))), 0.5, is_training())) * 0.3;
  }

  int runs = 0;
  torch::nn::Linear up;
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(32));
  torch::nn::Linear down;
};

/// Has an inverse of its own, a random draw and a counter.
struct Stretch : torch::nn::Module {
  Tensor forward(const Tensor& x) { return (x * factors(x)).flip(1); }
  Tensor inverse(const Tensor& y) { return y.flip(1) / (factors(y) * error); }
  Tensor factors(const Tensor& like) {
    if (!is_training()) return scale.exp();
    calls.add_(1);
    return (scale + at::rand_like(like) * 0.1).exp();
  }

  double error = 1;
  Tensor scale = register_parameter("scale", at::randn({kFeatures}) * 0.1);
  Tensor calls = register_buffer("calls", at::zeros({}));
};

/// Blocks as a sequence, and written out by hand. Each letter is one: additive, affine by exp or by
/// sigmoid, or a module.
struct Stack : Net {
  explicit Stack(const std::string& plan, bool by_hand = false, ReversibleOptions options = {})
      : kinds(plan),
        plain(by_hand),
        sequence(register_module("blocks", std::make_shared<ReversibleSequence>(options))) {
    for (const char kind : plan) {
      if (kind == 'm') {
        sequence->push_back(modules.emplace_back(std::make_shared<Stretch>()));
        continue;
      }
      const int64_t out = kind == 'a' ? kFeatures / 2 : kFeatures;
      const auto f = branches.emplace_back(std::make_shared<Branch>(kFeatures / 2, out));
      const auto g = branches.emplace_back(std::make_shared<Branch>(kFeatures / 2, out));
      if (kind == 'a') {
        sequence->push_back(std::make_shared<AdditiveCoupling>(f, g));
      } else {
        sequence->push_back(std::make_shared<AffineCoupling>(f, g, AffineOptions{-1, kind == 's'}));
      }
    }
  }

  Tensor forward(const Tensor& input) {
    if (!plain) return sequence->forward(input);
    auto branch = branches.begin();
    auto module = modules.begin();
    Tensor x = input.to(at::kFloat);
    for (const char kind : kinds) {
      if (kind == 'm') {
        x = (*module++)->forward(x);
        continue;
      }
      std::vector<Tensor> halves = x.chunk(2, 1);
      for (int i = 0; i < 2; ++i) {
        const Tensor h =
            (*branch++)->forward(halves[1 - i].contiguous().to(input.dtype())).to(at::kFloat);
        const std::vector<Tensor> parts = h.chunk(2, 1);
        halves[i] =
            kind == 'a'
                ? halves[i] + h
                : halves[i] * (kind == 'e' ? parts[0].exp() : (parts[0] + 2).sigmoid()) + parts[1];
      }
      x = at::cat(halves, 1);
    }
    return x.to(input.dtype());
  }
  Tensor loss(const Tensor& x) override {
    return (forward(x).to(at::kFloat) - x.flip(1)).square().mean();
  }

  std::string kinds;
  bool plain;
  std::shared_ptr<ReversibleSequence> sequence;
  std::vector<std::shared_ptr<Branch>> branches;
  std::vector<std::shared_ptr<Stretch>> modules;
};

std::shared_ptr<Stack> seeded_stack(const std::string& plan, bool by_hand = false,
                                    ReversibleOptions options = {}) {
  at::manual_seed(1);
  auto stack = std::make_shared<Stack>(plan, by_hand, options);
  stack->to(test_device());
  return stack;
}

/// Buffers and later draws must be identical, and each gradient within `tolerance`.
void expect_plain_results(const std::string& plan, double tolerance,
                          const std::function<void(Stack&, const Tensor&)>& train,
                          ReversibleOptions options = {}) {
  SCOPED_TRACE(plan);
  const auto outcome = [&](bool by_hand) {
    const auto stack = seeded_stack(plan, by_hand, options);
    const Tensor x = noise({64, kFeatures}).requires_grad_();
    const Tensor before = x.detach().clone();
    train(*stack, x);
    EXPECT_TRUE(identical(x, before));
    std::vector<Tensor> exact = stack->buffers();
    exact.push_back(noise({4}));
    std::vector<Tensor> gradients{x.grad()};
    for (const Tensor& weight : stack->parameters()) {
      if (weight.requires_grad()) gradients.push_back(weight.grad());
    }
    return std::pair(exact, gradients);
  };
  const auto [exact, gradients] = outcome(false);
  const auto [plain_exact, plain_gradients] = outcome(true);
  EXPECT_TRUE(identical(exact, plain_exact));
  for (size_t i = 0; i < gradients.size(); ++i)
    ASSERT_TRUE(close(gradients[i], plain_gradients[i], tolerance)) << i;
}

void one_pass(Stack& stack, const Tensor& x) { stack.loss(x).backward(); }

TEST(CheckpointReversible, GradientsMatchStoredActivations) {
  for (const std::string& plan :
       std::vector<std::string>{"a", "e", "s", "m", "amesma", std::string(64, 'a')})
    expect_plain_results(plan, 1e-4, one_pass);
}

TEST(CheckpointReversible, GradientsMatchUnderAutocastWithBackwardOutsideIt) {
  for (const auto& [type, tolerance] : {std::pair{at::kBFloat16, 5e-2}, {at::kHalf, 1e-2}}) {
    for (const int depth : {2, 32}) {
      expect_plain_results(
          std::string(depth, 'a'), tolerance, [&, narrow = type](Stack& stack, const Tensor& x) {
            const Tensor kernel = noise({1, 1, 1, 1}).abs() + 0.5;
            Tensor loss;
            {
              const precision::AutocastGuard autocast(narrow, test_device());
              const Tensor features = at::conv2d(x.view({64, 1, 1, kFeatures}), kernel).flatten(1);
              ASSERT_EQ(features.scalar_type(), narrow);
              loss = stack.loss(features);
            }
            (loss * 1024).backward();
          });
    }
  }
}

TEST(CheckpointReversible, ItSurvivesWhatAutogradAndRecomputationMayDo) {
  const auto expect = [](const std::function<void(Stack&, const Tensor&)>& train) {
    expect_plain_results("aema", 1e-4, train);
    expect_plain_results("maae", 1e-4, train, {.keep_every = 2});
  };
  expect([](Stack& stack, const Tensor& x) {
    const Tensor loss = stack.loss(x) + stack.loss(x * 2);
    stack.eval();
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
  });
  expect([](Stack& stack, const Tensor& x) {
    const Tensor slope =
        torch::autograd::grad({stack.loss(x)}, {x}, {}, true, /*create_graph=*/true)[0];
    slope.square().sum().backward();
  });
  expect([](Stack& stack, const Tensor& x) { checkpoint(&Stack::loss, &stack, x).backward(); });
  expect([](Stack& stack, const Tensor& x) {
    for (Tensor& weight : stack.branches[1]->parameters()) weight.set_requires_grad(false);
    stack.forward(x).mul_(2).square().mean().backward();
  });
}

TEST(CheckpointReversible, EachBranchRunsTwiceAndCheckpointedInputsBoundTheDrift) {
  std::vector<double> drifts;
  for (const int64_t period : {0, 4, 1}) {
    const auto stack =
        seeded_stack(std::string(32, 'e'), false, {.keep_every = period, .max_drift = INFINITY});
    one_pass(*stack, noise({64, kFeatures}));
    for (const auto& branch : stack->branches) EXPECT_EQ(branch->runs, 2);
    drifts.push_back(stack->sequence->drift());
  }
  EXPECT_GT(drifts[0], 2 * drifts[1]);
  EXPECT_GT(drifts[1], drifts[2]);
  EXPECT_LT(drifts[2], 1e-6);
}

TEST(CheckpointReversible, AWrongInverseAndOtherMistakesAreErrors) {
  const auto stack = seeded_stack("am", false, {.max_drift = 1e-3});
  const Tensor x = noise({8, kFeatures}).requires_grad_();
  EXPECT_LT(round_trip_error(stack->sequence, x), 1e-6);
  EXPECT_TRUE(stack->is_training() && stack->branches[0]->is_training());

  Tensor y = stack->forward(x).mul_(2);
  EXPECT_TRUE(fails_with("edited in place", [&] { y.sum().backward(); }));
  y = stack->forward(x);
  stack->branches[0]->down->weight.detach().mul_(2);
  EXPECT_TRUE(fails_with("edited in place", [&] { y.sum().backward(); }));

  stack->modules[0]->error = 1.01;
  EXPECT_GT(round_trip_error(stack->modules[0], x), 0.009);
  EXPECT_TRUE(fails_with("round_trip_error", [&] { one_pass(*stack, x); }));

  EXPECT_TRUE(fails_with("even size", [&] { stack->forward(noise({8, 5})); }));
  EXPECT_TRUE(fails_with("floats", [&] { stack->forward(x.to(at::kLong)); }));
  const auto relu = [](bool in_place) { return torch::nn::ReLU(torch::nn::ReLUOptions(in_place)); };
  EXPECT_TRUE(
      fails_with("edits its input", [&] { AdditiveCoupling(relu(true), relu(false)).forward(x); }));
  EXPECT_TRUE(fails_with("must return [8, 40]",
                         [&] { AffineCoupling(relu(false), relu(false)).forward(x); }));
  EXPECT_TRUE(fails_with("keep_every", [] { ReversibleSequence({.keep_every = -1}); }));
}

TEST(CheckpointReversible, NoWrongInverseHidesButAnOverflowIsNoError) {
  struct Cube : torch::nn::Module {
    static Tensor forward(const Tensor& x) { return x.pow(3) + 1; }
    Tensor inverse(const Tensor& y) const {
      return (y - 1).sign() * (y - 1).abs().pow(1.0 / 3) + error;
    }
    Tensor error;
  };
  const auto backward = [](const Tensor& x, int64_t column, double error) {
    const auto cube = std::make_shared<Cube>();
    cube->error = at::zeros({x.size(1)}, x.options());
    cube->error[column].fill_(error);
    ReversibleSequence sequence({.max_drift = 1e-3});
    sequence.push_back(cube);
    sequence.forward(x.clone().requires_grad_()).sum().backward();
  };
  const Tensor ones = at::ones({128, 1001}, test_device());
  for (const int64_t column : {1, 500})
    EXPECT_TRUE(fails_with("relative error", [&] { backward(ones, column, 1); }));
  EXPECT_TRUE(fails_with("relative error", [&] { backward(ones, 1, NAN); }));
  EXPECT_TRUE(fails_with("relative error", [&] { backward(ones * 0, 1, 1); }));
  EXPECT_NO_THROW(backward(ones * 0, 1, 0));
  ones[3][3].fill_(INFINITY);
  EXPECT_NO_THROW(backward(ones, 1, 0));
}

TEST(CheckpointReversible, ChannelsLastImagesKeepTheirMasks) {
  const auto outcome = [](bool stored) {
    at::manual_seed(1);
    const auto branch = [] {
      return torch::nn::Sequential(torch::nn::Dropout(0.5),
                                   torch::nn::Conv2d(torch::nn::Conv2dOptions(2, 2, 3).padding(1)),
                                   torch::nn::BatchNorm2d(2), torch::nn::Tanh());
    };
    ReversibleSequence sequence;
    for (int i = 0; i < 3; ++i)
      sequence.push_back(std::make_shared<AdditiveCoupling>(branch(), branch()));
    sequence.to(test_device());
    const Tensor x =
        noise({3, 4, 5, 6}).contiguous(at::MemoryFormat::ChannelsLast).requires_grad_();
    std::optional<activation::NoCheckpointGuard> direct;
    if (stored) direct.emplace();
    sequence.forward(x).square().sum().backward();
    return x.grad();
  };
  EXPECT_TRUE(close(outcome(false), outcome(true), 1e-5));
}

TEST(Reversible, MemoryDoesNotGrowWithDepth) {
  // Tensors at their peak, and besides them whatever the graph holds on the heap.
  const auto peak = [](int depth, bool by_hand, int64_t rows) {
    const kernels::CpuOptionsGuard scope({.caching_allocator = true});
    const auto stack = seeded_stack(std::string(depth, 'a'), by_hand);
    one_pass(*stack, noise({8, kFeatures}));  // so that the gradients exist
    const Tensor x = noise({rows, kFeatures});
    const int64_t before = take_device_usage().live;
    const auto heap = static_cast<int64_t>(mallinfo2().uordblks);
    const Tensor loss = stack->loss(x);
    const int64_t graph = static_cast<int64_t>(mallinfo2().uordblks) - heap;
    loss.backward();
    return static_cast<double>(take_device_usage().peak - before + graph);
  };
  const double shallow = peak(4, false, 40'000);
  const double deep = peak(64, false, 40'000);
  RecordProperty("bytes", fmt::format("{} {}", shallow, deep));
  EXPECT_LT(deep, 1.1 * shallow);
  EXPECT_GT(peak(64, true, 1000), 10 * peak(4, true, 1000));
}

TEST(RanksReversible, ItTrainsAsStoredActivationsDoAtEveryStageAndResumes) {
  for_each_stage([](const Settings& stage) {
    const Settings settings =
        stage + Settings{"optimizer.params.lr=0.1", "gradient_accumulation_steps=2",
                         "train_micro_batch_size_per_gpu=16"};
    const auto make = [](bool by_hand) {
      return [by_hand] { return std::make_shared<Stack>("aem", by_hand); };
    };
    Trainee plain(make(true), settings);
    plain.train(1, 3);
    const SharedScratch scratch;
    Trainee ours(make(false), settings);
    ours.train(1, 2);
    ours.save(scratch / "run");
    ours.train(3, 3);
    const std::vector<Tensor> weights = ours.weights();
    const std::vector<Tensor> expected = plain.weights();
    for (size_t i = 0; i < weights.size(); ++i) EXPECT_TRUE(close(weights[i], expected[i], 1e-4));
    Trainee resumed(make(false), settings, 9);
    resumed.engine.load(scratch / "run");
    resumed.train(3, 3);
    EXPECT_TRUE(identical(resumed.weights(), weights));
  });
}

TEST(RanksReversible, VerifyPassesInEveryPrecisionAndInPipelines) {
  for (const Settings& precision : std::vector<Settings>{
           {},
           {"bf16.enabled=true"},
           {R"(torch_autocast={"enabled": true, "dtype": "float16"})", "fp16.loss_scale=128"},
           {"deepshard.fp8.enabled=true", "deepshard.adascale.enabled=true"}}) {
    for (const std::string mode : {"never", "always"}) {
      SCOPED_TRACE(fmt::format("{} {}", precision, mode));
      Engine engine = pipeline_engine(
          [](Pipeline& layers) {
            for (const char* name : {"a", "b", "c", "d"})
              layers.add(name, [] { return std::make_shared<Stack>("aa"); });
            layers.set_loss([](const Tensor& y, const Tensor& x) {
              return (y.to(at::kFloat) - x).square().mean();
            });
          },
          precision + in_replicated_stages() + stage_three() +
              Settings{"optimizer.params.lr=0.1", "deepshard.pipeline.checkpoint=" + mode});
      for (int step = 0; step < 2; ++step) {
        const Tensor x = samples(64, 10 * step + engine.mesh().data().rank());
        EXPECT_FALSE(engine.verify_batch({{{x}, {x.flip(0)}}, {{-x}, {x}}})->skipped);
      }
    }
  }
}

}  // namespace
}  // namespace deepshard::testing
