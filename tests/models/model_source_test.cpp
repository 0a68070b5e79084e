#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/model_source.h>
#include <deepshard/models/presets.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

#include <cmath>

namespace deepshard::testing {
namespace {

using models::ModelSource;

/// The reference model, with some fields of its config.json replaced.
Verdict refuses_folder(std::string_view part, const Json& changes,
                       const std::string& weights = "model.safetensors") {
  const Scratch scratch;
  Json config = Json::parse(read_file(source_file("tests/reference/model/config.json")));
  config.update(changes);
  scratch.write("m/config.json", config.dump());
  scratch.write("m/" + weights, read_file(source_file("tests/reference/model/model.safetensors")));
  return fails_with(part, [&] { ModelSource(scratch / "m").build(); });
}

TEST(ModelSource, RefusesFoldersThatItWouldReadWrongly) {
  EXPECT_TRUE(refuses_folder("lacks h.2", {{"n_layer", 3}}));
  EXPECT_TRUE(refuses_folder("has no place", {{"n_layer", 1}}));
  EXPECT_TRUE(refuses_folder("calls for floats [300, 48]", {{"vocab_size", 300}}));
  EXPECT_TRUE(refuses_folder("a divisor", {{"n_head", 5}}));
  EXPECT_TRUE(refuses_folder("model_type", {{"model_type", "bert"}}));

  EXPECT_TRUE(refuses_folder("looks like weights", Json::object(), "pytorch_model.bin"));
  EXPECT_TRUE(fails_with("gpt2-nano", [] { ModelSource("gpt3").build(); }));
}

TEST(Gpt2, StartsNearTheUniformLoss) {
  at::manual_seed(1);
  const auto model = ModelSource("gpt2-nano").build();
  const auto loss =
      model->loss(at::randint(256, {4, 64}), at::randint(256, {4, 64})).item<double>();
  EXPECT_NEAR(loss, std::log(256), 0.1);
}

TEST(Gpt2, RecomputationChangesNoGradientUnderDropout) {
  const auto gradients = [](bool recompute) {
    at::manual_seed(1);
    const auto model = models::Architecture(models::gpt2_json({2, 32, 4, 16, 50, 0.2})).make({});
    model->set_recompute(recompute);
    const at::Tensor tokens = at::randint(50, {3, 16});
    model->loss(tokens, tokens.roll(1)).backward();
    std::vector<at::Tensor> result;
    for (const at::Tensor& weight : model->parameters()) result.push_back(weight.grad());
    return result;
  };
  const auto plain = gradients(false);
  const auto recomputed = gradients(true);
  for (size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(identical(recomputed[i], plain[i]));
}

}  // namespace
}  // namespace deepshard::testing
