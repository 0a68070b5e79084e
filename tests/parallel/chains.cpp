#include <ATen/ATen.h>
#include <deepshard/common/hash.h>
#include <deepshard/tests/parallel/chains.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {
namespace chains {

namespace nn = torch::nn;
using at::Tensor;
using Values = std::vector<Tensor>;

/// The same values in the pipeline and in the twin.
template <class Made, class... Args>
auto maker(uint64_t seed, Args... args) {
  return [=] {
    at::manual_seed(seed);
    return std::make_shared<Made>(args...);
  };
}

auto square(uint64_t seed) { return maker<nn::LinearImpl>(seed, kFeatures, kFeatures); }

Tensor error_of(const Tensor& result, const Tensor& target) {
  return (result - target.flip(1)).square().mean();
}

struct TiedTwin : Net {
  Tensor loss(const Tensor& x) override {
    return error_of(ends->forward(b->forward(a->forward(ends->forward(x)).relu()).tanh()), x);
  }

  std::shared_ptr<nn::LinearImpl> ends = register_module("ends", square(1)());
  std::shared_ptr<nn::LinearImpl> a = register_module("a", square(2)());
  std::shared_ptr<nn::LinearImpl> b = register_module("b", square(3)());
};

struct Source : nn::Module {
  Values forward(const Tensor& x) {
    const Tensor steps = x.view({-1, 10, 4}).slice(1, 0, 3 + x.size(0));
    const Tensor hidden = widen(steps);
    return {hidden,
            steps.select(2, 0).gt(0),
            steps.argmax(2),
            steps.abs().to(at::kDouble).mean(),
            spare(steps),
            Tensor(),
            x.new_empty({0, 3}),
            hidden.sin()};
  }

  nn::Linear widen = register_module("widen", nn::Linear(4, 6));
  nn::Linear spare = register_module("spare", nn::Linear(4, 2));
};

struct Mixer : nn::Module {
  Values forward(Values values) {
    const int64_t samples = values[0].size(0);
    EXPECT_EQ(values[0].sizes(), at::IntArrayRef({samples, 3 + samples, 6}));
    EXPECT_EQ(values[1].scalar_type(), at::kBool);
    EXPECT_EQ(values[2].scalar_type(), at::kLong);
    EXPECT_EQ(values[3].scalar_type(), at::kDouble);
    EXPECT_FALSE(values[3].requires_grad());
    EXPECT_FALSE(values[5].defined());
    EXPECT_EQ(values[6].sizes(), at::IntArrayRef({0, 3}));
    values[0] = (mix(values[0]) + at::embedding(table, values[2]))
                    .masked_fill(values[1].unsqueeze(2), 0.5)
                    .tanh() *
                values[3];
    return values;
  }

  nn::Linear mix = register_module("mix", nn::Linear(6, 6));
  Tensor table = register_parameter("table", at::randn({4, 6}));
};

/// The loss, from the seven tensors that flow between stages, the skip and the target.
Tensor mixed_loss(const Values& values) {
  return (values[0] * values.at(7) - values.at(8).mean()).square().mean();
}

struct MixedTwin : Net {
  MixedTwin() {
    for (int i = 0; i < 3; ++i)
      mixers.push_back(list->register_module(std::to_string(i), maker<Mixer>(i + 2)()));
  }

  Tensor loss(const Tensor& x) override {
    Values values = source->forward(x);
    for (const auto& mixer : mixers) values = mixer->forward(values);
    values.push_back(x);
    return mixed_loss(values);
  }

  std::shared_ptr<Source> source = register_module("source", maker<Source>(1)());
  std::shared_ptr<nn::Module> list = register_module("mixers", std::make_shared<nn::Module>());
  std::vector<std::shared_ptr<Mixer>> mixers;
};

struct Normed : nn::Module {
  Tensor forward(const Tensor& x) {
    return norm(conv(x.reshape({-1, 2, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast))).tanh();
  }

  nn::Conv2d conv =
      register_module("conv", nn::Conv2d(nn::Conv2dOptions(2, 2, 3).padding(1).bias(false)));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(2));
};

struct NormedTwin : Net {
  NormedTwin() {
    for (int i = 0; i < 4; ++i)
      blocks.push_back(register_module(std::to_string(i), maker<Normed>(i + 1)()));
  }

  Tensor loss(const Tensor& x) override {
    const Tensor outer = blocks[0]->forward(x);
    const Tensor inner = blocks[1]->forward(outer);
    return error_of((blocks[3]->forward(blocks[2]->forward(inner) * inner) + outer).flatten(1), x);
  }

  std::vector<std::shared_ptr<Normed>> blocks;
};

}  // namespace chains
}  // namespace

Chained tied_chain() {
  using namespace chains;
  return {[](Pipeline& layers) {
            layers.add("ends", square(1));
            layers.add("a", square(2));
            layers.add_function("relu", [](const at::Tensor& x) { return x.relu_(); });
            layers.add("b", square(3), [](torch::nn::LinearImpl& b, const at::Tensor& x) {
              return b.forward(x).tanh();
            });
            layers.add("ends", square(1));
            layers.set_loss(error_of);
          },
          std::make_shared<TiedTwin>};
}

Chained mixed_chain() {
  using namespace chains;
  return {[](Pipeline& layers) {
            layers.add("source", maker<Source>(1), {.stash = {"far"}});
            for (int i = 0; i < 3; ++i)
              layers.add("mixers." + std::to_string(i), maker<Mixer>(i + 2));
            layers.add_function("loss", mixed_loss, {.pop = {"far"}});
          },
          std::make_shared<MixedTwin>};
}

Chained normed_chain() {
  using namespace chains;
  using at::Tensor;
  return {[](Pipeline& layers) {
            const auto twice = [](Normed& block, const Tensor& x) {
              const Tensor y = block.forward(x);
              return std::pair(y, y);
            };
            layers.add("0", maker<Normed>(1), twice, {.stash = {"outer"}});
            layers.add("1", maker<Normed>(2), twice, {.stash = {"inner"}});
            layers.add("2", maker<Normed>(3),
                       [](Normed& block, const Tensor& x, const Tensor& skip) {
                         return block.forward(x) * skip;
                       },
                       {.pop = {"inner"}});
            layers.add("3", maker<Normed>(4),
                       [](Normed& block, const Tensor& x, const Tensor& skip) {
                         return (block.forward(x) + skip).flatten(1);
                       },
                       {.pop = {"outer"}});
            layers.set_loss(error_of);
          },
          std::make_shared<NormedTwin>};
}

}  // namespace deepshard::testing
