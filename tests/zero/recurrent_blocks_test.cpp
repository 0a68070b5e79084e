#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/rnn.h>

namespace deepshard::testing {
namespace {

struct Recurrent : Net {
  /// The simulated device has no cuDNN, so this does what `flatten_parameters` does with it: all
  /// matrices come first, and then all biases.
  void to(at::Device where, bool non_blocking) override {
    Net::to(where, non_blocking);
    if (!is_simulated() || where.is_cpu()) return;
    std::vector<at::Tensor> params = lstm->parameters();
    std::ranges::stable_sort(params, std::greater{}, &at::Tensor::dim);
    std::vector<at::Tensor> flat;
    flat.reserve(params.size());
    for (const at::Tensor& param : params) flat.push_back(param.detach().flatten());
    const at::Tensor block = at::cat(flat);
    for (int64_t at = 0; const at::Tensor& param : params)
      param.set_data(block.narrow(0, std::exchange(at, at + param.numel()), param.numel())
                         .view(param.sizes()));
  }
  using Net::to;

  at::Tensor loss(const at::Tensor& x) override {
    return std::get<0>(lstm(x.view({-1, 8, 5}).transpose(0, 1)))
        .mul(gain)
        .to(at::kFloat)
        .square()
        .mean();
  }

  /// cuDNN uses the parameters in place if these offsets are as it expects, and the first one's
  /// storage holds them all.
  std::vector<int64_t> offsets() const {
    const std::vector<at::Tensor> params = lstm->parameters();
    const auto address = [](const at::Tensor& t) {
      return static_cast<const char*>(t.const_data_ptr());
    };
    std::vector<int64_t> all{static_cast<int64_t>(params[0].storage().nbytes()),
                             params[0].storage_offset()};
    for (const at::Tensor& param : params) all.push_back(address(param) - address(params[0]));
    for (int64_t& bytes : all) bytes /= params[0].element_size();
    return all;
  }

  torch::nn::LSTM lstm =
      register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(5, 7).num_layers(2)));
  at::Tensor gain = register_parameter("gain", at::ones({7}) * 3);
};

TEST(RanksRecurrentBlocks, KeepTheLayoutThatCudnnReadsInPlace) {
  if (test_device().is_cpu()) GTEST_SKIP();
  const auto flattened = std::make_shared<Recurrent>();
  flattened->to(test_device(), false);
  for_each_stage([&](const Settings& stage) {
    for (const char* precision : {"bf16.enabled=false", "bf16.enabled=true"}) {
      Twins twins([] { return std::make_shared<Recurrent>(); },
                  stage + Settings{precision, "zero_optimization.reduce_bucket_size=64"});
      const auto& net = dynamic_cast<const Recurrent&>(*twins.net);
      EXPECT_EQ(net.offsets(), flattened->offsets());
      if (twins.engine.config().precision.bf16) continue;
      twins.train(3);
      EXPECT_EQ(net.offsets(), flattened->offsets());
    }
  });
}

}  // namespace
}  // namespace deepshard::testing
