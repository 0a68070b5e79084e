#include <ATen/CPUGeneratorImpl.h>
#include <deepshard/common/hash.h>
#include <deepshard/tests/support/nets.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

Tensor error_of(const Tensor& y, const Tensor& x) {
  return (y.to(at::kFloat) - x.slice(1, 0, y.size(1)).to(at::kFloat).sin()).square().mean();
}

struct Mlp : Net {
  Tensor loss(const Tensor& x) override { return error_of(out(norm(in(x).tanh())), x); }

  nn::Linear in = register_module("in", nn::Linear(kFeatures, 67));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{67}));
  nn::Linear out = register_module("out", nn::Linear(67, 35));
};

struct Tied : Net {
  Tensor loss(const Tensor& x) override {
    const Tensor tokens = x.slice(1, 0, 20).argmax(1);
    const Tensor logits = at::linear(mix(table(tokens)).tanh(), head);
    return at::cross_entropy_loss(logits.to(at::kFloat), x.argmax(1));
  }

  nn::Embedding table =
      register_module("table", nn::Embedding(nn::EmbeddingOptions(kFeatures, 24).padding_idx(3)));
  nn::Linear mix = register_module("mix", nn::Linear(24, 24));
  Tensor head = register_parameter("head", table->weight);
};

struct OddSizes : Net {
  Tensor loss(const Tensor& x) override {
    const Tensor h = x.mm(matrix).tanh() * frozen;
    const Tensor y =
        h.slice(1, 0, 7).mul(seven).mm(many.view({7, 143})) * one + scalar + none.sum();
    return error_of(y.slice(1, 100, 103).to(at::kDouble) * wide, x) + 0.1 * y.square().mean();
  }

  Tensor none = register_parameter("none", at::randn({0}));
  Tensor one = register_parameter("one", at::ones({1}));
  Tensor wide = register_parameter("wide", at::randn({3}, at::kDouble));
  Tensor seven = register_parameter("seven", at::randn({7}));
  Tensor many = register_parameter("many", at::randn({1001}) / 3);
  Tensor frozen = register_parameter("frozen", at::randn({33}), false);
  Tensor matrix = register_parameter("matrix", at::randn({kFeatures, 33}) / 6);
  Tensor scalar = register_parameter("scalar", at::zeros({}));
};

struct Stateful : Net {
  Stateful() { conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast)); }

  Tensor loss(const Tensor& x) override {
    const Tensor maps = norm(conv(x.view({-1, 2, 4, 5}))).relu();
    return error_of(std::get<0>(lstm(maps.flatten(2))).flatten(1), x);
  }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(nn::Conv2dOptions(2, 3, 2).bias(false)));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(3));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(12, 5).batch_first(true)));
};

struct Branching : Net {
  Tensor loss(const Tensor& x) override {
    const auto lead = x[0][0].item<double>();
    nn::Linear& branch = lead > 0.8 ? rare : lead > 0 ? left : right;
    return error_of(branch(trunk(x).tanh()), x);
  }

  nn::Linear trunk = register_module("trunk", nn::Linear(kFeatures, 9));
  nn::Linear left = register_module("left", nn::Linear(9, 5));
  nn::Linear never = register_module("never", nn::Linear(9, 5));
  nn::Linear rare = register_module("rare", nn::Linear(9, 5));
  nn::Linear right = register_module("right", nn::Linear(9, 5));
};

}  // namespace

std::shared_ptr<Net> make_mlp() { return std::make_shared<Mlp>(); }
std::shared_ptr<Net> make_tied() { return std::make_shared<Tied>(); }
std::shared_ptr<Net> make_odd_sizes() { return std::make_shared<OddSizes>(); }
std::shared_ptr<Net> make_stateful() { return std::make_shared<Stateful>(); }
std::shared_ptr<Net> make_branching() { return std::make_shared<Branching>(); }

Tensor samples(int64_t count, uint64_t seed) {
  return at::randn({count, kFeatures}, at::detail::createCPUGenerator(seed));
}

}  // namespace deepshard::testing
