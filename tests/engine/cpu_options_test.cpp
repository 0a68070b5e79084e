// Gradients are written in place by default. Whatever else autograd offers must not notice.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <deepshard/tests/support/twins.h>
#include <torch/csrc/autograd/autograd.h>

namespace deepshard::testing {
namespace {

using at::Tensor;
using Objective = std::function<Tensor(Net&, const Tensor&)>;

// Large enough for the matrix library to take the matmuls.
constexpr int64_t kRows = 48;

void expect_plain_results(const NetMaker& make, const std::function<void(Net&)>& prepare,
                          const Objective& objective) {
  for_each_stage([&](const Settings& stage) {
    Twins twins(make, stage + Settings{"optimizer.params.lr=0.1"});
    prepare(*twins.net);
    prepare(*twins.twin);
    for (int round = 0; round < 2; ++round) {
      double sum = 0;
      for (int rank = 0; rank < world().size(); ++rank) {
        const Tensor x = samples(kRows, 10 * round + rank);
        if (rank == world().rank())
          twins.engine.backward(twins.engine.forward(objective, *twins.net, x));
        const Tensor loss = objective(*twins.twin, x);
        twins.plain.backward(loss);
        sum += loss.item<double>();
      }
      twins.expect_update(twins.engine.step(), sum, world().size());
    }
  });
}

void leave(Net& /*net*/) {}

TEST(RanksCpuOptions, GradOnParametersEqualsPlainAndAddsNothingToTheUpdate) {
  for (const auto make : {make_mlp, make_tied}) {
    Twins twins(make, {"zero_optimization.stage=2"});
    const Tensor x = samples(kRows, 1);
    const Tensor loss = twins.engine.forward(&Net::loss, twins.net, x);
    const auto expect_plain_gradients = [&] {
      const auto ours = torch::autograd::grad({loss}, twins.net->parameters(), {}, true);
      const auto theirs = torch::autograd::grad({twins.twin->loss(x)}, twins.twin->parameters());
      for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(close(ours[i], theirs[i], 1e-5));
    };
    twins.engine.forward(expect_plain_gradients);
    twins.engine.backward(loss, {.retain_graph = true});
    expect_plain_gradients();
    const Tensor plain_loss = twins.twin->loss(x);
    twins.plain.backward(plain_loss);
    twins.expect_update(twins.engine.step(), plain_loss.item<double>(), 1);
  }
}

TEST(RanksCpuOptions, APenaltyOnTheInputsGradientEqualsPlain) {
  expect_plain_results(make_mlp, leave, [](Net& net, const Tensor& x) {
    const Tensor input = x.clone().requires_grad_();
    const Tensor loss = net.loss(input);
    return loss + 300 * torch::autograd::grad({loss}, {input}, {}, true, true)[0].square().sum();
  });
}

TEST(RanksCpuOptions, APenaltyOnTheParametersGradientsEqualsPlain) {
  for (const auto make : {make_mlp, make_tied}) {
    expect_plain_results(make, leave, [](Net& net, const Tensor& x) {
      Tensor loss = net.loss(x);
      for (const Tensor& gradient :
           torch::autograd::grad({loss}, net.parameters(), {}, true, true)) {
        loss = loss + gradient.square().sum();
      }
      return loss;
    });
  }
}

TEST(RanksCpuOptions, AHookOnAParameterSeesAndChangesItsFullGradient) {
  for (const auto make : {make_mlp, make_tied}) {
    expect_plain_results(
        make,
        [](Net& net) {
          net.parameters().front().register_hook([](const Tensor& g) { return g / g.norm(); });
        },
        &Net::loss);
  }
}

TEST(RanksCpuOptions, AParameterReadInManyWaysGetsThePlainGradient) {
  expect_plain_results(make_mlp, leave, [](Net& net, const Tensor& x) {
    const Tensor w = net.named_parameters()["in.weight"];
    const Tensor transposed = w.t();
    const Tensor h = x.mm(transposed);
    return net.loss(x) + h.mm(w).square().mean() + w.mm(transposed).square().mean() +
           h.addmm(x, transposed, 0.5, 2).square().mean() + w.mm(x.t()).square().mean() +
           transposed.mm(h.t()).square().mean() + w.square().mean();
  });
}

TEST(RanksCpuOptions, AWeightThatEachTimeStepReadsGetsThePlainGradient) {
  for (const int64_t steps : {2, 70}) {
    const Tensor start = at::randn({160, 160}, at::detail::createCPUGenerator(1)) / 12;
    const Tensor x = at::randn({4, 160}, at::detail::createCPUGenerator(2));
    const auto loss_of = [&](const Tensor& weight) {
      Tensor state = x.to(weight.device());
      for (int64_t i = 0; i < steps; ++i)
        state = (at::linear(state, weight) + state.roll(1)).sin() / 2 + 0.5;
      return state.mm(weight).square().mean() + weight.square().mean();
    };
    const auto model = std::make_shared<torch::nn::Module>();
    const Tensor weight = model->register_parameter("weight", start.clone());
    Engine engine(model,
                  config_with({"zero_optimization.stage=2", "gradient_clipping=0",
                               R"(optimizer={"type": "SGD", "params": {"lr": 1}})"}),
                  quiet());
    engine.backward(engine.forward(loss_of, weight));
    engine.step();
    const Tensor plain = start.clone().requires_grad_();
    EXPECT_TRUE(
        close(start - weight.cpu(), torch::autograd::grad({loss_of(plain)}, {plain})[0], 1e-4));
  }
}

TEST(RanksCpuOptions, EachSwitchGivesThePlainResult) {
  for (const char* off :
       {"deepshard.cpu.caching_allocator=false", "deepshard.cpu.fused_kernels=false",
        "deepshard.cpu.gradients_in_place=false", "deepshard.cpu.matrix_library=libtorch",
        "deepshard.cpu.threads=2"}) {
    SCOPED_TRACE(off);
    Twins(make_mlp, {off, "zero_optimization.stage=2", "train_micro_batch_size_per_gpu=48"})
        .train(2);
  }
}

}  // namespace
}  // namespace deepshard::testing
