// Folders that would train another model than their user means.
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/launcher/saving_run.h>

namespace deepshard::testing {
namespace {

class CommandModelFolder : public SavingRun {
 protected:
  CommandModelFolder() {
    std::filesystem::remove_all(scratch / "model");
    std::filesystem::copy(small_llama(), scratch / "model");
  }

  Words briefly(Words more = {}) const {
    more.emplace_back("--seq-len=8");
    return unsaved(1, more);
  }

  void remove_all_that_start_with(const std::string& start) const {
    for (const auto& entry : std::filesystem::directory_iterator(small_llama())) {
      if (const std::string name = entry.path().filename(); name.starts_with(start))
        std::filesystem::remove(scratch / ("model/" + name));
    }
  }
};

TEST_F(CommandModelFolder, ATokenizerWithoutWeightsNeedsFromScratch) {
  const auto loaded = train(1, briefly());
  const auto random = train(1, briefly({"--from-scratch"}));
  EXPECT_NE(random, loaded);
  remove_all_that_start_with("model");
  EXPECT_TRUE(refuses("--from-scratch", briefly()));
  EXPECT_EQ(train(1, briefly({"--from-scratch"})), random);
}

TEST_F(CommandModelFolder, WeightsWithoutTheirTokenizerNeedByteTokens) {
  remove_all_that_start_with("tokenizer");
  EXPECT_TRUE(refuses("--byte-tokens", briefly()));
  EXPECT_TRUE(refuses("--byte-tokens", {"generate", scratch / "model", "--prompt=a"}));
  train(1, command("run", 1, {"--byte-tokens", "--seq-len=8"}));
  EXPECT_EQ(run_program("deepshard", {"generate", scratch / "run", "--prompt=a"}).status, 0);
}

TEST_F(CommandModelFolder, AnAdapterIsNotLeftOutSilently) {
  scratch.write("model/adapter_model.safetensors", "");
  EXPECT_TRUE(refuses("adapter_model.safetensors is part of an adapter", briefly()));
}

TEST_F(CommandModelFolder, AttentionThatIsNotCausalIsRefused) {
  Json config = Json::parse(read_file(scratch / "model/config.json"));
  config["is_causal"] = false;
  scratch.write("model/config.json", config.dump());
  EXPECT_TRUE(refuses("is_causal is false", briefly()));
}

TEST_F(CommandModelFolder, AResumeKeepsItsKindOfTokensEvenOnOtherData) {
  remove_all_that_start_with("tokenizer");
  EXPECT_TRUE(refuses("--byte-tokens", {"tokenize", "--model", scratch / "model", "--data", data,
                                        "--output", scratch / "a.npy"}));
  const Words flags{"--seq-len=8", "--tokenizer", small_llama()};
  const auto expected = train(1, command("whole", 2, flags));
  train(1, command("run", 1, flags));
  data = scratch.write("moved.txt", read_file(data));
  EXPECT_EQ(train(1, command("run", 2, {"--resume"})), expected);

  std::filesystem::copy(std::filesystem::path(small_llama()) / "tokenizer.json", scratch / "model");
  train(1, command("own", 1, {"--seq-len=8"}));
  remove_all_that_start_with("tokenizer");
  EXPECT_TRUE(refuses("--byte-tokens", command("own", 2, {"--resume", "--ignore-changes"})));
}

}  // namespace
}  // namespace deepshard::testing
