// How `verify` holds deepshard's kernels to LibTorch's.
#include <deepshard/models/architecture.h>
#include <deepshard/tests/kernels/both_passes.h>
#include <deepshard/tests/support/ranks.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace {

TEST(ReferencePass, IsNotMisledByActivationsAtAKink) {
  namespace nn = torch::nn;
  at::manual_seed(1);
  const nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(16, 16, 3).bias(false)), nn::ReLU(),
                             nn::Conv2d(16, 16, 3), nn::BatchNorm2d(16), nn::ReLU());
  // Each filter sums to 0, so in the constant half of the image only rounding decides the sign.
  const Tensor filters = model->parameters()[0].detach();
  filters.sub_(filters.mean({1, 2, 3}, true));
  const Tensor x = at::randn({2, 16, 20, 20});
  x.slice(2, 10).fill_(0.7);
  const Tensor target = at::randn({2, 16, 16, 16});
  Engine engine(model.ptr(), testing::config_with({}), testing::quiet());
  engine.verify([&] { return at::mse_loss(model.ptr()->forward(x), target); });
  EXPECT_NO_THROW(engine.step());
}

TEST(ReferencePass, KeepsLibTorchsValuesIfOursDiffer) {
  const torch_ext::ReferencePassGuard reference(our_layers());
  for (const double factor : {1.00001, 1.001, double{NAN}}) {
    const Tensor ours = at::ones({4}) * factor;
    const Tensor result =
        torch_ext::cross_check([&] { return ours.clone(); }, [] { return at::ones({4}); });
    EXPECT_TRUE(identical(result, factor < 1.0001 ? ours : at::ones({4})));
  }
  const Tensor overflowed = at::tensor({1.0F, INFINITY});
  const Tensor kept =
      torch_ext::cross_check([] { return at::ones({2}); }, [&] { return overflowed.clone(); });
  EXPECT_TRUE(kept.equal(overflowed));
}

TEST(ReferencePass, InBf16ADecodersLogitsEqualTheEnginesBitForBit) {
  if (supported_gemms().empty()) GTEST_SKIP();
  for (const char* family : {"llama", "gemma2", "gpt2"}) {
    SCOPED_TRACE(family);
    at::manual_seed(1);
    config::Json described{{"model_type", family}, {"vocab_size", 64}};
    if (described["model_type"] == "gpt2") {
      described.update({{"n_layer", 2}, {"n_embd", 64}, {"n_head", 2}, {"attn_pdrop", 0.1}});
    } else {
      described.update({{"num_hidden_layers", 2},
                        {"hidden_size", 64},
                        {"intermediate_size", 96},
                        {"num_attention_heads", 2},
                        {"num_key_value_heads", 1},
                        {"head_dim", 32}});
    }
    const auto model = models::Architecture(described).make({});
    model->to(at::kBFloat16);
    const Tensor tokens = at::randint(64, {2, 50}, at::kLong);
    const auto logits_with = [&](const torch_ext::CpuOptions& options) {
      const CpuOptionsGuard scope(options);
      at::manual_seed(2);
      return model->logits(tokens);
    };
    const Tensor ours = logits_with(our_layers());
    EXPECT_FALSE(identical(logits_with({}), ours));
    const torch_ext::ReferencePassGuard reference(our_layers());
    EXPECT_TRUE(identical(logits_with({}), ours));
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
