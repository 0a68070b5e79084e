#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>
#include <deepshard/tests/support/ranks.h>

#include <cmath>

namespace deepshard::testing {
namespace {

class CommandEstimate : public ::testing::Test {
 protected:
  static constexpr double kBytes = 2 * 8.03e9;  // of Llama-3-8B in bf16

  void SetUp() override {
    scratch_.write("config.json",
                   R"({"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "max_position_embeddings": 8192, "tie_word_embeddings": false})");
    scratch_.write("ds.json", R"({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
        "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}})");
  }

  Outcome run(int ranks, std::vector<std::string> words, const std::string& model = {}) const {
    words.insert(words.end(), {"--config", scratch_ / "ds.json", "--model",
                               model.empty() ? scratch_ / "" : model, "--world-size",
                               std::to_string(ranks), "--json"});
    words.insert(words.begin(), "estimate");
    return run_program("deepshard", words);
  }

  Json on_h100s(int ranks, std::vector<std::string> words = {}) const {
    words.insert(words.end(), {"--gpu=h100", "--seq-len=4096"});
    const Outcome outcome = run(ranks, words);
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    return Json::parse(outcome.out);
  }

  Scratch scratch_;
};

TEST_F(CommandEstimate, Llama3HasARingsTrafficAndControlMessagesThatGrowWithLogN) {
  for (const int ranks : {8, 64, 512}) {
    const Json plan = on_h100s(ranks);
    // A ring passes the model on three times: for forward, for backward, and as gradients.
    const double ring = 3 * kBytes * (ranks - 1) / ranks;
    EXPECT_NEAR(plan["sent_per_update"], ring, 0.1 * ring);
    EXPECT_NEAR(plan["sent_between_hosts"], ranks == 8 ? 0 : ring, ranks == 8 ? 0 : 0.1 * ring);
    EXPECT_EQ(plan["control_messages"], 6 * std::log2(ranks));
    EXPECT_LE(plan["collectives"], 4 * 32);
    EXPECT_LT(plan["step_seconds"], 1.1 * plan["compute_seconds"].get<double>());
    EXPECT_GT(plan["device"]["NCCL's buffers"], 1e9);
  }
}

TEST_F(CommandEstimate, TheTrafficFollowsTheEnginesSchedule) {
  const auto between_hosts = [&](const Settings& settings) {
    std::vector<std::string> words;
    for (const std::string& setting : settings) words.push_back("--set=" + setting);
    return on_h100s(64, words)["sent_between_hosts"].get<double>() / kBytes;
  };
  const std::string many = "gradient_accumulation_steps=10";
  const double once = between_hosts({});
  EXPECT_NEAR(between_hosts({many}), 10 * once, 0.01);
  EXPECT_NEAR(between_hosts({many, "zero_optimization.stage=1"}), 2 * 63.0 / 64, 0.01);
  EXPECT_NEAR(between_hosts({many, "zero_optimization.stage=2"}), 11 * 63.0 / 64, 0.05);
  EXPECT_NEAR(between_hosts({many, "zero_optimization.zero_hpz_partition_size=8"}), 2 * 7.0 / 8,
              0.01);
  EXPECT_NEAR(between_hosts({"communication_data_type=fp32"}), once + 63.0 / 64, 0.01);
  // In rank order, each of a host's 8 GPUs sends the 56 remote ranks their chunks.
  EXPECT_NEAR(between_hosts({"deterministic_mode=true"}), once - 63.0 / 64 + 7, 0.01);
}

TEST_F(CommandEstimate, ASlowNetworkShowsInTheStepAndInTheSuggestion) {
  const Json slow =
      on_h100s(16, {"--network=ethernet-100", "--set=gradient_accumulation_steps=8", "--suggest"});
  EXPECT_GT(slow["step_seconds"], slow["sent_between_hosts"].get<double>() / 12.5e9);
  const Json& best = slow["suggestion"];
  EXPECT_LT(best["step_seconds"], slow["step_seconds"].get<double>() / 4);
  EXPECT_EQ(best["config"]["train_batch_size"], 128);
  scratch_.write("ds.json", best["config"].dump());
  const Json again = on_h100s(16, {"--network=100"});
  EXPECT_EQ(again["fits"], true);
  EXPECT_NEAR(again["step_seconds"], best["step_seconds"], 1e-6);
  EXPECT_TRUE(on_h100s(16, {"--memory=4GB", "--suggest"})["suggestion"].is_null());
}

TEST_F(CommandEstimate, APipelinesMessagesTakeTheNetworksTime) {
  const Json plan = on_h100s(16, {"--network=1", "--accumulation=8", "--set=pipeline.stages=2",
                                  "--set=zero_optimization.stage=1"});
  EXPECT_GT(plan["sent_between_hosts"], 8 * 8 * 4096.0 * 4096);
  EXPECT_GT(plan["step_seconds"], plan["sent_between_hosts"].get<double>() / 125e6);
}

TEST_F(CommandEstimate, ASuggestionLeavesAutoToTheFlagsOfTheRun) {
  scratch_.write("ds.json", R"({"train_micro_batch_size_per_gpu": "auto", "_owner": "vision",
      "bfloat16": {"enabled": "auto"}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
      "zero_optimization": {"stage": 2, "cpu_offload": true, "reduce_bucket_size": "auto"}})");
  const Json best = Json::parse(run(2, {"--gpu=h100", "--bf16", "--suggest"}, "gpt2-nano").out);
  const Json& config = best["suggestion"]["config"];
  ASSERT_TRUE(config.is_object());
  EXPECT_EQ(config["bf16"]["enabled"], "auto");
  EXPECT_EQ(config["optimizer"]["params"]["lr"], "auto");
  EXPECT_EQ(config["_owner"], "vision");
  EXPECT_FALSE(contains(config.dump(), "offload"));
  EXPECT_FALSE(config.contains("deepshard"));
  scratch_.write("ds.json", config.dump());
  const Json again = Json::parse(run(2, {"--gpu=h100", "--bf16", "--steps=7"}, "gpt2-nano").out);
  EXPECT_NEAR(again["step_seconds"], best["suggestion"]["step_seconds"], 1e-9);
}

TEST_F(CommandEstimate, ASuggestionKeepsTheSequenceGroups) {
  const Outcome outcome =
      run(4, {"--gpu=h100", "--suggest", "--set=sequence_parallel_size=2"}, "llama-nano");
  ASSERT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_GT(Json::parse(outcome.out)["suggestion"]["step_seconds"], 0);
}

TEST_F(CommandEstimate, KnowsEveryFamilyAndFeature) {
  const std::vector<Settings> features{
      {"tensor_parallel.autotp_size=2", "activation_checkpointing.partition_activations=true"},
      {"bf16.enabled=false", "deepshard.cpu.fused_kernels=false", "pipeline.stages=2"},
      {"deepshard.fp8.enabled=true", "optimizer.type=Lamb",
       "zero_optimization.offload_optimizer.device=cpu"}};
  size_t turn = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(source_file("tests/pretrained/families"))) {
    if (!exists(entry.path() / "config.json")) continue;
    std::vector<std::string> words{"--gpu=h100"};
    for (const std::string& setting : features[turn++ % features.size()])
      words.push_back("--set=" + setting);
    if (contains(read_file(entry.path() / "config.json"), "num_experts_per_tok")) {
      EXPECT_TRUE(contains(run(4, words, entry.path()).error, "depends on its routing"));
      words.front() = R"(--set=expert_parallel={"enabled": true, "autoep_size": 2})";
      EXPECT_EQ(run(4, words, entry.path()).status, 0);
      continue;
    }
    const Outcome outcome = run(4, words, entry.path());
    ASSERT_EQ(outcome.status, 0) << entry.path() << outcome.error;
    EXPECT_GT(Json::parse(outcome.out)["sent_per_update"], 0);
  }
  EXPECT_GE(turn, 9);
}

TEST_F(CommandEstimate, NamesTheGpusAndNetworksThatItKnows) {
  EXPECT_TRUE(contains(run(8, {"--gpu=gtx"}).error, "a100, l40s, h100"));
  for (const char* network : {"--network=fast", "--network=0", "--network=nan", "--network=10 Gb"})
    EXPECT_TRUE(contains(run(8, {"--gpu=H100", network}).error, "such as 3200, or one of ib-hdr"));
  EXPECT_TRUE(contains(run(8, {"--suggest"}).error, "--gpu"));
}

}  // namespace
}  // namespace deepshard::testing
