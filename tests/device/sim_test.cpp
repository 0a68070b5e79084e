// The simulated device is held to the CPU, and to the faults that it should catch.
#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <deepshard/device/streams.h>
#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/nets.h>
#include <torch/nn/modules/rnn.h>

#include <thread>

namespace deepshard::testing {
namespace {

using at::Tensor;

struct Recurrent : Net {
  Tensor loss(const Tensor& x) override {
    return std::get<0>(gru(x.view({-1, 4, 10}))).square().mean();
  }

  torch::nn::GRU gru = register_module("gru", torch::nn::GRU(10, 6));
};

TEST(SimDevice, GivesTheCpusGradientsAndBuffers) {
  const NetMaker recurrent = [] { return std::make_shared<Recurrent>(); };
  for (const NetMaker& make :
       std::vector<NetMaker>{make_mlp, make_tied, make_odd_sizes, make_stateful, recurrent}) {
    const auto outcome = [&](at::Device where) {
      at::manual_seed(1);
      const auto net = make();
      net->to(where);
      net->loss(samples(6, 1).to(where)).backward();
      std::vector<Tensor> results = net->buffers();
      for (const Tensor& weight : net->parameters()) {
        if (weight.requires_grad()) results.push_back(weight.grad());
      }
      return results;
    };
    const auto expected = outcome(at::kCPU);
    const auto actual = outcome(sim::device());
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(actual[i].device(), sim::device());
      EXPECT_TRUE(close(actual[i], expected[i], 1e-5)) << i;
    }
  }
}

TEST(SimDevice, IsStrictAboutPlacementAndHasAThreadAndAGenerator) {
  const Tensor x = at::ones({3}, sim::device()).requires_grad_();
  EXPECT_TRUE(fails_with("are mixed", [&] { x.dot(at::ones({3})); }));
  EXPECT_TRUE(at::empty({3}, sim::device()).isnan().all().item<bool>());
  const Tensor y = x * 2;
  std::thread::id thread;
  y.register_hook([&](const Tensor&) { thread = std::this_thread::get_id(); });
  y.sum().backward();
  EXPECT_NE(thread, std::this_thread::get_id());

  at::manual_seed(1);
  const Tensor mask = at::dropout(at::ones({50}, sim::device()), 0.5, true);
  const Tensor on_cpu = at::rand({4});
  at::manual_seed(1);
  EXPECT_TRUE(identical(at::rand({4}), on_cpu));
  EXPECT_TRUE(identical(at::dropout(at::ones({50}, sim::device()), 0.5, true), mask));
}

TEST(SimDevice, RunsACopyOnlyWhenItIsAwaitedAndReportsRaces) {
  const device::Stream side = device::new_stream(sim::device());
  const Tensor host = at::ones({8}).pin_memory();
  for (const bool awaited : {true, false}) {
    const Tensor target = at::zeros({8}, sim::device());
    const device::Event ready(device::current_stream(sim::device()));
    {
      const c10::OptionalStreamGuard guard(side);
      ready.await();
      target.copy_(host, true);
    }
    if (awaited) device::Event(side).await();
    EXPECT_EQ(target.sum().item<float>(), awaited ? 8 : 0);
    EXPECT_EQ(sim::take_faults().empty(), awaited);
    device::synchronize(side);
  }
}

}  // namespace
}  // namespace deepshard::testing
