#include <ATen/ATen.h>
#include <deepshard/data/tokenizer/tokenizer.h>
#include <deepshard/models/layers.h>
#include <deepshard/models/model_source.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::testing {
namespace {

TEST(RandomWeights, AreNormalIndependentAndFollowTheSeed) {
  at::manual_seed(1);
  const at::Tensor first = models::random_matrix(1001, 999, 0.5).flatten();
  const at::Tensor second = models::random_matrix(1001, 999, 0.5).flatten();
  const auto mean = [](const at::Tensor& t) { return t.to(at::kDouble).mean().item<double>(); };
  EXPECT_NEAR(mean(first), 0, 0.002);
  EXPECT_NEAR(mean(first.square()), 0.25, 0.002);
  EXPECT_NEAR(mean(first.abs() > 1.5), 0.0027, 0.0003);
  for (const at::Tensor& other : {second, first.roll(1), first.roll(4)})
    EXPECT_NEAR(mean(first * other), 0, 0.001);
  at::manual_seed(1);
  EXPECT_TRUE(identical(models::random_matrix(1001, 999, 0.5).flatten(), first));
}

TEST(Llama, GivesTheLogitsOfTransformers) {
  const Json recorded = recorded_llama();
  const at::Tensor ids = at::tensor(recorded["ids"].get<std::vector<int64_t>>()).unsqueeze(0);
  EXPECT_TRUE(close(models::load(small_llama())->logits(ids)[0][-1],
                    at::tensor(recorded["last_logits"].get<std::vector<float>>()), 1e-5));
}

TEST(LanguageModel, TokenByTokenGivesTheLogitsOfTheWholeText) {
  const at::NoGradGuard no_grad;
  for (const std::string& name : {small_llama(), source_file("tests/reference/model").string()}) {
    const auto model = models::load(name);
    const at::Tensor ids = at::arange(24).view({2, 12}) * 9;
    const at::Tensor whole = model->logits(ids);
    models::KVCache past;
    for (int64_t end = 5; end <= 12; ++end)
      EXPECT_TRUE(close(model->next_logits(ids.slice(1, past.length, end), past),
                        whole.select(1, end - 1), 1e-5));
    EXPECT_TRUE(fails_with("one token at a time", [&] { model->next_logits(ids, past); }));
    EXPECT_TRUE(fails_with("do not fit", [&] { model->logits(ids.repeat({1, 9})); }));
  }
}

TEST(RanksLlama, FineTunesAsTransformersDoesWhenSplitAndRecomputed) {
  if (world().size() == 3) GTEST_SKIP();
  const Json recorded = recorded_llama();
  const std::vector<data::Token> tokens =
      data::Tokenizer("", read_file(small_llama() + "/tokenizer.json"))
          .encode(read_file(source_file("tests/reference/text.txt")));
  const at::Tensor samples =
      at::tensor(std::vector<int64_t>(tokens.begin(), tokens.end())).unfold(0, 33, 32);
  for (const bool split : {false, true}) {
    ConfigSource source = ConfigSource::from_text(recorded["config"].dump());
    source.set("deepshard.transport=" + transport_name());
    if (split && world().size() > 1) source.set("tensor_parallel.autotp_size=2");
    if (split) source.set("activation_checkpointing.partition_activations=true");
    std::shared_ptr<models::LanguageModel> model;
    Engine engine(
        [&](const Mesh& mesh) {
          (model = models::load(small_llama(), mesh.tensor()))->to(test_device());
          return model;
        },
        source, quiet());
    model->set_recompute(split);
    const int64_t micro = engine.config().batch.micro;
    int64_t first = engine.mesh().data().rank() * micro;
    for (const Json& row : recorded["steps"]) {
      const at::Tensor batch = samples.narrow(0, std::exchange(first, first + 4), micro);
      engine.backward(engine.forward(&models::LanguageModel::loss, model, batch.slice(1, 0, -1),
                                     batch.slice(1, 1)));
      const Update update = *engine.step();
      ASSERT_NEAR(update.loss, row["loss"], 1e-5 * update.loss);
      ASSERT_NEAR(update.grad_norm, row["grad_norm"], 1e-5 * update.grad_norm);
    }
  }
}

TEST(RanksLlama, OnAGpuFp32AttentionGetsAsManyKeysAsQueries) {
  if (test_device().is_cpu()) GTEST_SKIP();
  struct : torch_ext::DispatchMode {
    void dispatch(torch_ext::OperatorCall& call) override {
      if (const auto flag = call.number("enable_gqa")) grouped.push_back(*flag);
      call.run();
    }
    std::vector<double> grouped;
  } watcher;
  const auto model = models::load("llama-nano");
  const at::Tensor ids = at::arange(16).view({2, 8});
  const at::Tensor expected = model->logits(ids);
  model->to(test_device());
  const torch_ext::DispatchModeGuard mode_guard(watcher);
  EXPECT_TRUE(close(model->logits(ids.to(test_device())), expected, 1e-4));
  EXPECT_EQ(watcher.grouped, std::vector<double>(4, 0));
}

}  // namespace
}  // namespace deepshard::testing
