#include <deepshard/deepshard.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/tests/support/ranks.h>
#include <deepshard/tests/support/shared_scratch.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

namespace deepshard::testing {
namespace {

/// A model that is not a torch::nn::Module, as one from another language would be.
struct LooseTensors final : ModelView {
  struct NoModes final : TrainModes, std::enable_shared_from_this<NoModes> {
    std::shared_ptr<const TrainModes> present() const override { return shared_from_this(); }
    void restore() const override {}
  };

  std::vector<Module> modules() const override {
    return {{.path = "", .type = "Net"},
            {.path = "layer",
             .type = "Layer",
             .parameters = {{"layer.weight", weight}},
             .buffers = {{"layer.seen", seen}}}};
  }
  std::shared_ptr<const TrainModes> modes() const override { return std::make_shared<NoModes>(); }

  static at::Tensor loss(const at::Tensor& x, const at::Tensor& w) { return x.mm(w).tanh().mean(); }

  at::Tensor weight =
      torch::linspace(-1, 1, 4096).view({64, 64}).to(test_device()).clone().requires_grad_();
  at::Tensor seen = torch::zeros({}, test_device());
};

at::Tensor loose_samples(int rank) {
  return torch::linspace(-0.1, 0.1 * rank, 128).view({2, 64}).to(test_device());
}

TEST(RanksModelView, AModelThatIsNoModuleTrainsAndResumesAsPlainTrainingDoes) {
  const LooseTensors plain;
  for (int rank = 0; rank < world().size(); ++rank)
    LooseTensors::loss(loose_samples(rank), plain.weight).div(world().size()).backward();
  const at::Tensor expected = (plain.weight - plain.weight.grad()).detach().cpu();

  for_each_stage([&](const Settings& stage) {
    const SharedScratch scratch;
    auto trained = std::make_shared<LooseTensors>();
    Engine engine =
        Engine::from_view([&](const Mesh&) { return trained; }, config_with(stage), quiet());
    EXPECT_EQ(engine.model(), nullptr);
    engine.backward(engine.forward([&] {
      trained->seen.add_(world().rank());
      return checkpoint(LooseTensors::loss, loose_samples(world().rank()), trained->weight);
    }));
    engine.step();
    engine.save(scratch / "run");
    engine.wait_for_save();

    auto resumed = std::make_shared<LooseTensors>();
    Engine other =
        Engine::from_view([&](const Mesh&) { return resumed; }, config_with({}), quiet());
    other.load(scratch / "run");
    EXPECT_TRUE(resumed->weight.detach().cpu().allclose(expected, 1e-5, 1e-7));
    EXPECT_FLOAT_EQ(resumed->seen.item<float>(), static_cast<float>(world().size() - 1) / 2);
  });
}

}  // namespace
}  // namespace deepshard::testing
