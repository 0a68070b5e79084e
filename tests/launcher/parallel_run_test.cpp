// Sequence parallelism, experts and Muon through the command.
#include <c10/util/accumulate.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/launcher/saving_run.h>
#include <deepshard/tests/support/safetensors.h>

namespace deepshard::testing {
namespace {

class CommandParallel : public SavingRun {
 protected:
  CommandParallel() {
    scratch.write("model/config.json", R"({"model_type": "mixtral", "num_hidden_layers": 2,
        "hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_local_experts": 4, "max_position_embeddings": 301, "vocab_size": 256,
        "output_router_logits": true, "router_aux_loss_coef": 0.1})");
    scratch.write("config.json", R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Muon", "params": {"lr": 0.002, "eps": 1e-5}},
        "zero_optimization": {"stage": 1}, "activation_checkpointing": {}})");
  }

  static Words layout(int sequence, int expert, const Words& more) {
    Words words{"--set=sequence_parallel_size=" + std::to_string(sequence),
                "--set=expert_parallel.enabled=true",
                "--set=expert_parallel.autoep_size=" + std::to_string(expert)};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }
};

TEST_F(CommandParallel, AMixtralIsVerifiedAndResumesWithOtherSequenceAndExpertSizes) {
  if (!has_mpi()) GTEST_SKIP();
  const std::vector<Json> expected = train(1, command("one", 4));
  train(4,
        command("split", 2, layout(2, 2, {"--set=tensor_parallel.autotp_size=2", "--verify=1"})));
  train(4, command("split", 3,
                   layout(1, 2,
                          {"--resume", "--set=tensor_parallel.autotp_size=1",
                           "--set=pipeline.stages=2"})));
  const std::vector<Json> rows = train(
      4,
      command("split", 4,
              layout(4, 4,
                     {"--resume", "--set=pipeline.stages=1", "--set=zero_optimization.stage=3"})));
  ASSERT_EQ(rows.size(), expected.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const char* key : {"loss", "aux_loss", "grad_norm"})
      EXPECT_NEAR(rows[i][key], expected[i][key], 1e-3 * expected[i][key].get<double>())
          << key << i;
    EXPECT_EQ(c10::sum_integers(rows[i]["expert_load"]["layers.1.mlp"].get<std::vector<int64_t>>()),
              8 * 301 * 2);
  }
}

TEST_F(CommandParallel, VerifyCoversAPipelineOfSequenceGroups) {
  if (!has_mpi()) GTEST_SKIP();
  const Outcome outcome = run_program("deepshard",
                                      unsaved(1, layout(2, 2,
                                                        {"--set=pipeline.stages=2", "--verify=1",
                                                         "--set=bf16.enabled=true", "--no-save"})),
                                      4);
  EXPECT_EQ(outcome.status, 0) << outcome.error;
  EXPECT_TRUE(contains(outcome.out, "equals plain training of the undivided model"));
}

TEST_F(CommandParallel, AnExportHasEachExpertsMatricesUnderTheirPublishedNames) {
  for (const std::string family : {"mixtral", "qwen3_moe"}) {
    Words words = command(
        family, 1,
        layout(1, ranks(2), {"--set=optimizer.params.lr=0", "--byte-tokens", "--seq-len=8"}));
    *std::ranges::find(words, scratch / "model") = family_file(family);
    *std::ranges::find(words, data) = scratch.write("tokens.txt", std::string(200, '!'));
    train(2, words);
    const Outcome outcome =
        run_program("deepshard", {"export", scratch / family, scratch / (family + "-out")});
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    const storage::Tensors exported =
        storage::read_safetensors(scratch / (family + "-out/model.safetensors"));
    const storage::Tensors original =
        storage::read_safetensors(family_file(family + "/model.safetensors"));
    ASSERT_EQ(exported.size(), original.size());
    for (const auto& [name, values] : original)
      EXPECT_TRUE(identical(exported.at(name).to(values.dtype()), values)) << name;
  }
}

}  // namespace
}  // namespace deepshard::testing
