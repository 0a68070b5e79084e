// Plug-ins, pretrained folders and the examples, through the built programs.
#include <deepshard/data/tokenizer/tokenizer.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>

namespace deepshard::testing {
namespace {

class CommandCustomModel : public ::testing::Test {
 protected:
  using Words = std::vector<std::string>;

  static int pair() { return has_mpi() ? 2 : 1; }

  static Outcome succeed(const Words& words, int ranks = 1) {
    Outcome outcome = run_program("deepshard", words, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    return outcome;
  }

  Words spirals(const Words& more) const {
    Words words{"train",
                "--model",
                std::string(DEEPSHARD_PROGRAM_DIR) + "/../lib/libspirals.so",
                "--config",
                source_file("examples/plugin/ds_config.json"),
                "--metrics",
                scratch / "metrics"};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }

  Json last_row() const { return read_json_lines(scratch / "metrics").back(); }

  const Scratch scratch;
};

TEST_F(CommandCustomModel, APluginTrainsAlikeWithEveryFeatureAndResumes) {
  succeed(spirals({"--steps=150", "--eval-fraction=0.1"}));
  EXPECT_LT(last_row()["eval_loss"], 0.1);
  const double expected = read_json_lines(scratch / "metrics")[7]["loss"];

  const Outcome first =
      succeed(spirals({"--steps=4", "--eval-fraction=0.1", "--verify=2", "--output",
                       scratch / "run", "--set=zero_optimization.stage=3",
                       "--set=zero_optimization.stage3_param_persistence_threshold=0",
                       "--set=activation_checkpointing.partition_activations=true",
                       fmt::format("--set=tensor_parallel.autotp_size={}", pair())}),
              has_mpi() ? 4 : 1);
  EXPECT_TRUE(contains(first.out, "verified: the first 2"));
  EXPECT_FALSE(contains(first.out, "has not called"));  // so it shares the command's engine
  succeed(spirals({"--steps=8", "--eval-fraction=0.1", "--output", scratch / "run", "--resume"}),
          pair());
  EXPECT_NEAR(last_row()["loss"], expected, 1e-5);
  EXPECT_TRUE(
      contains(succeed({"export", scratch / "run", scratch / "export"}).out, "no config.json"));
}

TEST_F(CommandCustomModel, APluginsFaultsAreNamed) {
  const auto refuses = [&](const char* part, const Words& words) {
    const Outcome outcome = run_program("deepshard", words);
    return outcome.status == 1 ? contains(outcome.error, part)
                               : ::testing::AssertionFailure() << outcome.error;
  };
  EXPECT_TRUE(
      refuses("the only option is width", spirals({"--steps=1", "--model-option", "depth=3"})));
  EXPECT_TRUE(refuses("--seq-len is for the built-in", spirals({"--steps=1", "--seq-len=3"})));
  Words words = spirals({"--steps=1"});
  words[2] = std::string(DEEPSHARD_PROGRAM_DIR) + "/../lib/libdeepshard.so";
  EXPECT_TRUE(refuses("is not a plug-in", words));
  words[2] = scratch.write("empty.so", "");
  EXPECT_TRUE(refuses("cannot load the plug-in", words));
}

TEST_F(CommandCustomModel, GreedyTextIsThatOfTransformers) {
  const data::Tokenizer tokenizer("", read_file(small_llama() + "/tokenizer.json"));
  const Json recorded = recorded_llama();
  std::string expected;
  for (const int64_t token : recorded["greedy"]) expected += tokenizer.decode(token);
  EXPECT_EQ(
      succeed({"generate", small_llama(), "--prompt=The", "--temperature=0", "--max-new-tokens=12"})
          .out,
      expected + "\n");
}

TEST_F(CommandCustomModel, TextAndItsTokensTrainAlike) {
  const Json recorded = recorded_llama();
  const std::string text = source_file("tests/reference/text.txt");
  succeed(
      {"tokenize", "--model", small_llama(), "--data", text, "--output", scratch / "tokens.bin"});
  for (const std::string& data : {text, scratch / "tokens.bin"}) {
    succeed({"train", "--model", small_llama(), "--data", data, "--seq-len=32", "--no-shuffle",
             "--steps=10", "--config", scratch.write("config.json", recorded["config"].dump()),
             "--metrics", scratch / "metrics"},
            pair());
    EXPECT_NEAR(last_row()["loss"], recorded["steps"].back()["loss"], 1e-4);
  }
}

TEST_F(CommandCustomModel, AResumeOnTokensKeepsTheSavedTokenizer) {
  std::filesystem::create_directory(scratch / "bare");
  std::filesystem::copy(small_llama() + "/config.json", scratch / "bare");
  succeed({"tokenize", "--model", small_llama(), "--data", source_file("tests/reference/text.txt"),
           "--output", scratch / "tokens.npy"});
  for (const std::string& more : {"--tokenizer=" + small_llama(), std::string("--resume")}) {
    succeed({"train", "--model", scratch / "bare", "--data", scratch / "tokens.npy", "--seq-len=8",
             more == "--resume" ? "--steps=2" : "--steps=1", "--config",
             source_file("examples/ds_config.json"), "--output", scratch / "run", more});
  }
  succeed({"export", scratch / "run", scratch / "export"});
  EXPECT_EQ(read_file(scratch / "export/tokenizer.json"),
            read_file(small_llama() + "/tokenizer.json"));
}

TEST_F(CommandCustomModel, TheFineTuningExampleExportsAFolderThatGeneratesAsItsCheckpoint) {
  if (!has_mpi()) GTEST_SKIP();
  const std::string path =
      fmt::format("PATH={}:{}:{}", DEEPSHARD_PROGRAM_DIR,
                  std::filesystem::path(DEEPSHARD_MPIEXEC).parent_path().string(), getenv("PATH"));
  // The recorded GPT-2 has bytes as tokens, and the Llama a tokenizer.
  for (const std::string& model : {source_file("tests/reference/model").string(), small_llama()}) {
    const Scratch output;
    const Outcome outcome =
        run_program("/usr/bin/env",
                    {path, "SEQ_LEN=32", "STEPS=4", source_file("examples/finetune/finetune.sh"),
                     model, source_file("tests/reference/text.txt"), output / ""});
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    const std::string said =
        succeed({"generate", output / "run", "--prompt=The", "--top-k=40"}).out;
    EXPECT_GT(said.size(), std::strlen("The\n"));  // it may soon draw an end token
    EXPECT_TRUE(outcome.out.ends_with(said));
    EXPECT_EQ(std::filesystem::exists(output / "model/tokenizer.json"), model == small_llama());
  }
}

TEST_F(CommandCustomModel, TheEmbeddingAndTheSimulationLearn) {
  EXPECT_TRUE(contains(run_program("deepshard_embedding", {}, pair()).out, "ranks, loss 0.000"));
  EXPECT_LT(std::ranges::count(read_file(source_file("examples/embedding/main.cpp")), '\n'), 40);
  if (!has_mpi()) return;
  const Outcome outcome = run_program("deepshard_simulation", {}, 4);
  EXPECT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_TRUE(contains(outcome.out, "2 of 4 ranks trained to a loss of 0.000"));
}

TEST_F(CommandCustomModel, TheVersionNamesWhatItIsBuiltOn) {
  const std::string version = succeed({"--version"}).out;
  for (const char* part : {"deepshard 0.", "LibTorch: 2.", "MPI: ", "CUDA: ", "kernels: "})
    EXPECT_TRUE(contains(version, part));
}

}  // namespace
}  // namespace deepshard::testing
