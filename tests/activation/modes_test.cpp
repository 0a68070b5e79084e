// How a region finds the train and eval modes of the engine's model.
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {
namespace {

struct WatchedLayer : torch::nn::Module {
  bool is_training() const noexcept override {
    ++looks;
    return Module::is_training();
  }
  at::Tensor forward(const at::Tensor& x) const {
    return at::dropout(x * gain, 0.5, is_training()).sin();
  }

  static inline int64_t looks = 0;
  std::shared_ptr<WatchedLayer> unregistered;
  at::Tensor gain = register_parameter("gain", at::ones({8}, test_device()));
};

struct WatchedModel : torch::nn::Module {
  explicit WatchedModel(int depth) {
    for (int i = 0; i < depth; ++i)
      layers.push_back(register_module(std::to_string(i), std::make_shared<WatchedLayer>()));
  }
  std::vector<std::shared_ptr<WatchedLayer>> layers;
};

TEST(CheckpointModes, AreReadAFixedNumberOfTimesForEachModule) {
  const auto looks_at = [](int depth) {
    const auto model = std::make_shared<WatchedModel>(depth);
    Engine engine(model, config_with({}), quiet());
    WatchedLayer::looks = 0;
    engine.backward(engine.forward([&] {
      at::Tensor x = at::ones({8}, test_device());
      for (const auto& layer : model->layers) x = checkpoint(layer, x);
      return x.sum();
    }));
    return WatchedLayer::looks;
  };
  EXPECT_LE(looks_at(50), 10 * looks_at(5));
}

at::Tensor through_both(const std::shared_ptr<WatchedLayer>& own, const at::Tensor& x,
                        bool toggles) {
  if (toggles) own->unregistered->eval();
  const at::Tensor y = own->unregistered->forward(own->forward(x));
  if (toggles) own->unregistered->train();
  return y.sum();
}

TEST(CheckpointModes, ThoseOfAModuleThatIsNoArgumentAreReplayedAndRestored) {
  const auto model = std::make_shared<WatchedModel>(2);
  const auto own = model->layers[0];
  const auto other = own->unregistered = model->layers[1];
  Engine engine(model, config_with({}), quiet());
  const at::Tensor x = at::ones({8}, test_device());
  // The recomputation stops before it switches back.
  engine.backward(engine.forward([&] { return checkpoint(through_both, own, x, true); }));
  EXPECT_TRUE(other->is_training());
  engine.step();

  const at::Tensor loss = engine.forward([&] { return checkpoint(through_both, own, x, false); });
  other->eval();
  engine.backward(loss);
  EXPECT_FALSE(other->is_training());
  engine.step();

  const auto capturing =
      unchecked_captures([other](const std::shared_ptr<WatchedLayer>& layer, const at::Tensor& t) {
        return other->forward(layer->forward(t));
      });
  EXPECT_NO_THROW(engine.backward(engine.forward([&] {
    const at::Tensor first = checkpoint(capturing, own, x);
    other->train();
    return checkpoint(capturing, own, first).sum();
  })));
}

}  // namespace
}  // namespace deepshard::testing
