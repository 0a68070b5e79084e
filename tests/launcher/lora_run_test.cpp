// LoRA through the command, against what PEFT made of the same model, adapter and data.
#include <ATen/ATen.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/launcher/chat_run.h>

namespace deepshard::testing {
namespace {

class CommandFineTuningLora : public ChatRun {
 protected:
  at::Tensor last_logits(models::ModelSource source) const {
    const at::Tensor ids = at::tensor(recorded["probe"].get<std::vector<int64_t>>()).unsqueeze(0);
    return std::move(source).build()->logits(ids)[0][-1];
  }

  const Words from_adapter{"--adapter", chat_file("adapter")};
};

// F9 and F12
TEST_F(CommandFineTuningLora, AtStageThreeBothExportsGiveTheLogitsOfPeft) {
  expect_losses(train(2, tuning("run", from_adapter)), recorded["lora"]);
  const at::Tensor expected = at::tensor(recorded["lora_logits"].get<std::vector<float>>());
  EXPECT_TRUE(fails_with("deepshard export makes", [&] { models::load(scratch / "run"); }));
  output_of({"export", scratch / "run", scratch / "merged"});
  EXPECT_TRUE(close(last_logits(models::ModelSource(scratch / "merged")), expected, 1e-5));

  output_of({"export", scratch / "run", scratch / "adapter", "--adapter"});
  const models::Adapter ours = models::Adapter::open(scratch / "adapter");
  for (const auto& [name, tensor] : models::Adapter::open(chat_file("adapter")).tensors)
    EXPECT_EQ(ours.tensors.at(name).sizes(), tensor.sizes());
  models::ModelSource adapted(scratch / "model");
  adapted.add_adapter(ours);
  EXPECT_TRUE(close(last_logits(adapted), expected, 1e-5));

  const auto answer = [&](const std::string& model) {
    return output_of({"generate", scratch / model, "--chat", "--prompt=Hi", "--temperature=0",
                      "--max-new-tokens=9"});
  };
  EXPECT_EQ(answer("run"), answer("merged"));
}

// F12
TEST_F(CommandFineTuningLora, AMergeThatRoundingWouldEraseIsRefused) {
  train(1, tuning("run", {"--lora-rank=2", "--set=optimizer.params.lr=1e-5"}));
  EXPECT_TRUE(
      refuses("would erase", {"export", scratch / "run", scratch / "merged", "--dtype=bf16"}));
  EXPECT_FALSE(std::filesystem::exists(scratch / "merged"));
  // Weights that 16 bits cannot hold are rounded by more than such an adapter changes them.
  train(1, tuning("random", {"--lora-rank=2", "--from-scratch", "--set=optimizer.params.lr=1e-5"}));
  EXPECT_TRUE(
      refuses("would erase", {"export", scratch / "random", scratch / "merged", "--dtype=bf16"}));
  train(1, tuning("larger", from_adapter));
  output_of({"export", scratch / "larger", scratch / "merged", "--dtype=bf16"});
}

// F11
TEST_F(CommandFineTuningLora, TokensThatWouldStayUntrainedAreRefused) {
  const std::string own = read_file(chat_file("model/chat_template.jinja"));
  std::filesystem::copy(chat_file("adapter"), scratch / "adapter");
  scratch.write("adapter/chat_template.jinja", "<|spare|>" + own);
  EXPECT_TRUE(refuses("another chat template", tuning("run", {"--adapter", scratch / "adapter"})));
  scratch.write("model/chat_template.jinja", "<|spare|>" + own);
  EXPECT_TRUE(refuses(R"(has not learnt ("<|spare|>"))", tuning("run", {"--lora-rank=2"})));
  train(1, tuning("run"));
  // A base model's rows for these tokens look like any others.
  std::filesystem::remove(scratch / "model/chat_template.jinja");
  EXPECT_TRUE(refuses(R"(has not learnt ("<|im_start|>"))",
                      tuning("base", {"--lora-rank=2", "--chat-template",
                                      chat_file("model/chat_template.jinja")})));
}

TEST_F(CommandFineTuningLora, ACheckpointHoldsOnlyTheAdapterAndKnowsItsBase) {
  const Words flags{"--lora_r=3", "--lora_dropout=0.1", "--lora-targets=q_proj,down_proj",
                    "--bf16"};
  const auto with = [&](const std::string& steps) {
    Words words = flags;
    words.push_back(steps);
    return words;
  };
  const std::vector<Json> whole = train(2, tuning("whole", with("--steps=6")));
  train(2, tuning("run", with("--steps=2")));
  const checkpoints::Manifest manifest =
      checkpoints::Manifest::read(checkpoints::find(scratch / "run"));
  EXPECT_EQ(manifest.tensors.size(), 2 * 2 * 2);
  EXPECT_TRUE(contains(output_of({"inspect", scratch / "run"}), manifest.base));
  const Words resume{"train", "--output", scratch / "run", "--resume", "--steps=6"};
  EXPECT_TRUE(refuses("--lora-rank differs", tuning("run", {"--resume", "--lora-rank=4"})));
  EXPECT_EQ(train(2, resume), whole);
  EXPECT_EQ(state_of("run"), state_of("whole"));

  std::string weights = read_file(scratch / "model/model.safetensors");
  weights[weights.size() - 2] ^= 1;
  scratch.write("model/model.safetensors", weights);
  EXPECT_TRUE(refuses("had the checksum " + manifest.base, resume));
  EXPECT_TRUE(refuses("with --base", {"export", scratch / "run", scratch / "merged"}));
  output_of({"export", scratch / "run", scratch / "merged", "--base", chat_file("model")});
}

TEST_F(CommandFineTuningLora, RandomBaseWeightsAreKeptInTheCheckpoint) {
  const std::vector<Json> whole =
      train(1, tuning("whole", {"--lora-rank=2", "--from-scratch", "--steps=3"}));
  train(1, tuning("run", {"--lora-rank=2", "--from-scratch", "--steps=1"}));
  EXPECT_EQ(train(1, {"train", "--output", scratch / "run", "--resume", "--steps=3"}), whole);
  output_of({"export", scratch / "run", scratch / "merged"});
  EXPECT_TRUE(
      refuses("random weights", {"export", scratch / "run", scratch / "adapter", "--adapter"}));
}

TEST_F(CommandFineTuningLora, TheEstimateKnowsWhatIsFrozen) {
  const auto estimate = [&](const std::string& flag) {
    return Json::parse(output_of(
        {"estimate", "--config", scratch / "config.json", "--model=gpt2", "--json", flag}));
  };
  const Json full = estimate("--world-size=1");
  const Json lora = estimate("--lora-rank=8");
  EXPECT_EQ(lora["trained_weights"], 12 * 8 * 16 * 768);
  EXPECT_EQ(lora["device"]["optimizer"], 8 * lora["trained_weights"].get<double>());
  EXPECT_GT(lora["device"]["weights"], full["device"]["weights"]);
}

}  // namespace
}  // namespace deepshard::testing
