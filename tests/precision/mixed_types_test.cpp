#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

struct TwoLayers : nn::Module {
  static std::shared_ptr<TwoLayers> make(at::Device where) {
    at::manual_seed(1);
    auto net = std::make_shared<TwoLayers>();
    net->to(where);
    return net;
  }

  nn::Linear first = register_module("first", nn::Linear(4, 6));
  nn::Linear second = register_module("second", nn::Linear(6, 3));
  Tensor shift = register_buffer("shift", at::linspace(0, 1, 6));
  Tensor frozen = register_parameter("frozen", at::randn({4, 4}), false);
};

/// `ours` gets each rank's `input` as it is, and `plain` writes the casts out.
void expect_plain_gradients(const Settings& settings, at::ScalarType type,
                            const std::function<Tensor(int)>& input,
                            const std::function<Tensor(TwoLayers&, const Tensor&)>& ours,
                            const std::function<Tensor(TwoLayers&, const Tensor&)>& plain,
                            double tolerance) {
  const auto net = TwoLayers::make(test_device());
  const auto twin = TwoLayers::make(at::kCPU);
  for (const Tensor& weight : twin->parameters()) weight.set_data(weight.to(type));
  Engine engine(net, config_with(settings), quiet());
  engine.verify([&](const Tensor& x) { return ours(*net, x); }, input(world().rank()));
  for (int rank = 0; rank < world().size(); ++rank)
    (plain(*twin, input(rank)) / world().size()).backward();
  for (const char* name : {"first.weight", "second.weight"}) {
    const Tensor expected = twin->named_parameters()[name].grad();
    EXPECT_GT(expected.norm().item<double>(), 1e-3);
    EXPECT_TRUE(close(engine.gradient(net->named_parameters()[name]), expected, tolerance)) << name;
  }
  EXPECT_FALSE(engine.step()->skipped);
}

TEST(RanksMixedTypes, UnixTimesKeepTheirBitsUntilUsedWithAParameter) {
  const auto times = [](int rank) {
    return samples(4, rank).slice(1, 0, 5).to(at::kDouble) + 1.7e9;
  };
  const auto loss = [](TwoLayers& net, const Tensor& gaps) {
    return net.second(net.first(gaps).tanh()).square().mean();
  };
  for_each_stage([&](const Settings& stage) {
    expect_plain_gradients(
        stage, at::kFloat, times,
        [&](TwoLayers& net, const Tensor& t) { return loss(net, t.diff()); },
        [&](TwoLayers& net, const Tensor& t) { return loss(net, t.diff().to(at::kFloat)); }, 1e-5);
  });
}

TEST(RanksMixedTypes, TargetsAndBuffersStayFp32InABf16Model) {
  const auto pressures = [](int rank) { return samples(4, rank).slice(1, 0, 7) + 1013; };
  const auto loss = [](bool by_hand) {
    return [by_hand](TwoLayers& net, const Tensor& rows) {
      const auto narrow = [&](const Tensor& x) { return by_hand ? x.to(at::kBFloat16) : x; };
      const Tensor y =
          net.second(narrow(net.first(narrow(rows.slice(1, 0, 4) - 1013)) + net.shift));
      return (y - (rows.slice(1, 4) - 1013)).square().mean();
    };
  };
  for_each_stage([&](const Settings& stage) {
    expect_plain_gradients(stage + Settings{"bf16.enabled=true"}, at::kBFloat16, pressures,
                           loss(false), loss(true), 2e-2);
  });
}

TEST(RanksMixedTypes, ARecomputationCastsAsItsForwardPassDid) {
  const auto block = [](TwoLayers* net, const Tensor& x) {
    return net->second(net->first(x.mm(net->frozen)).tanh());
  };
  for_each_stage([&](const Settings& stage) {
    expect_plain_gradients(
        stage + Settings{"bf16.enabled=true"}, at::kBFloat16,
        [](int rank) { return samples(4, rank).slice(1, 0, 4); },
        [&](TwoLayers& net, const Tensor& x) { return checkpoint(block, &net, x).square().mean(); },
        [&](TwoLayers& net, const Tensor& x) {
          return block(&net, x.to(at::kBFloat16)).square().mean();
        },
        2e-2);
  });
}

TEST(MixedTypes, OnlyAParameterNarrowsAnInput) {
  const auto net = TwoLayers::make(at::kCPU);
  const auto lstm = net->register_module("lstm", nn::LSTM(4, 3));
  const auto norm = net->register_module("norm", nn::LayerNorm(std::vector<int64_t>{4}));
  Engine engine(net, config_with({"bf16.enabled=true"}), quiet());
  const Tensor x = at::rand({4, 4});
  const Tensor h = at::rand({4, 4}, at::kBFloat16).requires_grad_();
  const Tensor rows = at::arange(4);
  engine.forward([&] {
    for (const Tensor& y :
         {x.mm(net->frozen), net->frozen.t().matmul(x), at::einsum("ij,jk", {x, net->frozen}),
          norm->forward(x.to(at::kDouble)), std::get<0>(lstm->forward(x.unsqueeze(1))),
          at::conv1d(x, net->frozen.unsqueeze(2)), h.clone().index_add_(0, rows, x)})
      EXPECT_EQ(y.scalar_type(), at::kBFloat16);
    const Tensor wide = h.to(at::kFloat);
    EXPECT_TRUE(identical(x.mm(h), x.mm(wide)));
    EXPECT_TRUE(identical(h.lerp(x, 0.5), wide.lerp(x, 0.5)));
    const Tensor loss = at::binary_cross_entropy(h, x);
    EXPECT_TRUE(identical(loss, at::binary_cross_entropy(wide, x)));
    EXPECT_EQ(at::l1_loss(h * 0, at::scalar_tensor(1013.5)).item<double>(), 1013.5);
    (loss + at::mse_loss(h, x)).backward();
  });
  EXPECT_THROW(x.mm(net->frozen), c10::Error);
}

struct Product : torch::autograd::Function<Product> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& weight) {
    context->save_for_backward({x});
    return x.mm(weight.t());
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {Tensor(), gradients[0].t().mm(context->get_saved_variables()[0])};
  }
};

TEST(MixedTypes, ACustomFunctionsBackwardTakesAnFp32Argument) {
  nn::Linear layer(nn::LinearOptions(4, 3).bias(false));
  Engine engine(layer.ptr(), config_with({"bf16.enabled=true"}), quiet());
  engine.backward(engine.forward(
      [&](const Tensor& x) { return Product::apply(x, layer->weight).sum(); }, at::ones({2, 4})));
  EXPECT_NEAR(engine.step()->grad_norm, 2 * std::sqrt(12), 1e-5);
}

TEST(RanksMixedTypes, ModulesKeptInFp32TrainInFp32) {
  for_each_stage([](const Settings& stage) {
    std::string log;
    const auto net = TwoLayers::make(test_device());
    Engine engine(
        net,
        config_with(stage + Settings{"bf16.enabled=true",
                                     R"(data_types.keep_in_fp32_modules=["sec*d", "absent"])"}),
        quiet(&log));
    EXPECT_EQ(net->first->weight.scalar_type(), at::kBFloat16);
    EXPECT_EQ(net->second->weight.scalar_type(), at::kFloat);
    EXPECT_TRUE(world().rank() > 0 || contains(log, R"("absent" matches no parameter)"));
    engine.verify([&](const Tensor& x) { return net->second(net->first(x)).square().mean(); },
                  samples(4, world().rank()).slice(1, 0, 4));
    EXPECT_FALSE(engine.step()->skipped);
  });
}

}  // namespace
}  // namespace deepshard::testing
