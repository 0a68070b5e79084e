// What `checkpoint` accepts, and that none of it changes a bit.
#include <deepshard/tests/activation/block.h>
#include <deepshard/tests/activation/outcomes.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/modules/transformerlayer.h>

#include <map>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

Tensor through(const BlockHandle& block, const Tensor& x) { return block->forward(x); }

static_assert(!activation::SafeToRepeat<std::function<void()>>);
static_assert(activation::kIsBorrowed<std::reference_wrapper<std::vector<Tensor>>> &&
              activation::kIsBorrowed<Tensor*> &&
              activation::kIsBorrowed<std::shared_ptr<std::vector<Tensor>>> &&
              activation::kIsBorrowed<at::TensorList>);

TEST(Checkpoint, TakesModulesFunctionsAndMembersAndNeedsNoInputGradient) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([](const BlockHandle& block, const Caller& call) {
        for (int step = 0; step < 3; ++step) {
          Tensor h = call(block, noise({8, 16}));
          h = call(&through, block, h);
          h = call(&NoisyBlock::forward, block.get(), h);
          call(block->up, h).square().mean().backward();
        }
      }));
}

TEST(Checkpoint, TakesAndReturnsContainersAndPlainValues) {
  struct Pair {
    Tensor value;
    int64_t count;
  };
  const auto mix = [](const BlockHandle& block, const std::vector<Tensor>& list,
                      const std::tuple<Tensor, std::optional<Tensor>, double>& tuple,
                      const std::map<std::string, Tensor>& named, const Pair& pair,
                      const std::string& key) {
    const auto& [ids, mask, factor] = tuple;
    const Tensor h = block->forward(list[0] * list[1] + named.at(key) * pair.value) * factor;
    EXPECT_TRUE(list[0].is_same(list[1]) && !list[2].defined());
    return Pair{h.index_select(0, ids).masked_fill(mask.value_or(Tensor()), 0), pair.count + 1};
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        const Tensor h = block->forward(noise({8, 16}));
        const Pair result = call(
            mix, block, std::vector<Tensor>{h, h, {}},
            std::tuple{at::arange(5, test_device()), std::optional(noise({16}) > 0), 0.5},
            std::map<std::string, Tensor>{{"key", h.cos()}}, Pair{h.sin(), 1}, std::string("key"));
        EXPECT_EQ(result.count, 2);
        result.value.square().sum().backward();
      }));
}

TEST(Checkpoint, RegionsMayBeNested) {
  const auto twice = [](const Caller& call, const BlockHandle& block, const Tensor& x) {
    return call(block, call(block, x).sin()) * x;
  };
  const auto four_times = [](const Caller& call, decltype(twice) inner, const BlockHandle& block,
                             const Tensor& x) {
    return call(inner, call, block, call(inner, call, block, x));
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        call(four_times, call, twice, block, noise({8, 16})).square().mean().backward();
      }));
}

TEST(Checkpoint, AllowsASecondBackwardAndADoubleOne) {
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([](const BlockHandle& block, const Caller& call) {
        const Tensor loss = call(block, call(block, noise({8, 16}))).square().mean();
        loss.backward({}, true);
        const Tensor slope = torch::autograd::grad({loss}, {block->up->weight}, {}, true, true)[0];
        (loss + slope.square().sum()).backward();
      }));
}

TEST(Checkpoint, MayDifferentiateInsideARegion) {
  const auto force = [](const Caller& call, const BlockHandle& block, const Tensor& x) {
    const Tensor position = x.clone().requires_grad_();
    const Tensor energy = call(block, position).square().sum();
    return torch::autograd::grad({energy}, {position}, {}, true, true)[0].sin() * energy;
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        call(force, call, block, noise({8, 16})).square().mean().backward();
      }));
}

TEST(Checkpoint, MayEndInItsOwnBackwardAnyNumberOfTimes) {
  const auto force = [](const BlockHandle& block, const Tensor& x) {
    const Tensor position = x.clone().requires_grad_();
    return torch::autograd::grad({block->up(position).tanh().sum()}, {position}, {}, true, true)[0];
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        for (int step = 0; step < 70; ++step)
          block->forward(call(force, block, noise({8, 16}))).square().mean().backward();
      }));
}

TEST(Checkpoint, RunsWhateverStillFillsOrEditsASavedTensor) {
  const auto leaky = [](const BlockHandle& block, const Tensor& x) {
    return at::rrelu(block->forward(x), 0.1, 0.3, true);
  };
  const auto clamped = [](const BlockHandle& block, const Tensor& x) {
    Tensor h = block->forward(x).sigmoid();
    h.data().clamp_(0.45, 0.55);
    return h;
  };
  EXPECT_TRUE(
      recompute_changes_nothing<NoisyBlock>([&](const BlockHandle& block, const Caller& call) {
        const Tensor h = call(clamped, block, noise({8, 16}));
        (h.is_cpu() ? call(leaky, block, h) : h).square().mean().backward();
      }));
}

struct StockLayers : nn::Module {
  Tensor forward(const Tensor& ids) {
    const Tensor h = std::get<0>(lstm(table(ids)));
    return encoder(std::get<0>(gru(h)));
  }

  nn::Embedding table =
      register_module("table", nn::Embedding(nn::EmbeddingOptions(9, 8).max_norm(1)));
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(nn::LSTMOptions(8, 8).num_layers(2).dropout(0.2)));
  nn::GRU gru = register_module("gru", nn::GRU(8, 8));
  nn::TransformerEncoderLayer encoder = register_module(
      "encoder",
      nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16)));
};

TEST(Checkpoint, ChangesNoBitOfStockLayers) {
  EXPECT_TRUE(recompute_changes_nothing<StockLayers>([](const auto& layers, const Caller& call) {
    (call(layers, at::randint(9, {5, 3}).to(test_device())) * noise({8})).sum().backward();
  }));
}

struct Chain : nn::Module {
  Chain() {
    for (int i = 0; i < 3; ++i) {
      layers->push_back(std::make_shared<NoisyBlock>());
      layers->push_back(nn::ReLU(nn::ReLUOptions(true)));
    }
  }

  nn::Sequential layers = register_module("layers", nn::Sequential());
};

TEST(Checkpoint, CutsASequenceAnywhereEvenBeforeAnInPlaceLayer) {
  for (const int64_t regions : {1, 2, 4, 6, 100}) {
    EXPECT_TRUE(recompute_changes_nothing<Chain>([&](const auto& chain, const Caller& call) {
      const Tensor x = noise({8, 16});
      (call.recompute ? checkpoint_sequential(chain->layers, regions, x)
                      : chain->layers->forward(x))
          .square()
          .mean()
          .backward();
    })) << regions;
  }
  EXPECT_TRUE(
      fails_with("1 or more", [] { checkpoint_sequential(Chain().layers, 0, noise({8, 16})); }));
}

}  // namespace
}  // namespace deepshard::testing
