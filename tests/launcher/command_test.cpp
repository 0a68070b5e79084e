#include <deepshard/checkpoints/folder.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/program.h>

#include <regex>

namespace deepshard::testing {
namespace {

int several() { return has_mpi() ? 3 : 1; }

int64_t occurrences(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return std::distance(std::sregex_iterator(text.begin(), text.end(), expression), {});
}

class CommandTrain : public ::testing::Test {
 protected:
  Outcome train(int ranks, const std::vector<std::string>& more = {}) const {
    std::vector<std::string> words{"train"};
    for (const auto& [name, value] : options) words.insert(words.end(), {name, value});
    words.insert(words.end(), more.begin(), more.end());
    return run_program("deepshard", words, ranks);
  }

  std::vector<Json> metrics(int ranks, const std::vector<std::string>& more = {}) const {
    const Outcome outcome = train(ranks, more);
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    return read_json_lines(options.at("--metrics"));
  }

  void expect_one_message(const std::string& option, const std::string& value, const char* part) {
    const std::string usual = std::exchange(options[option], value);
    const Outcome outcome = train(several());
    options[option] = usual;
    EXPECT_GT(outcome.status, 0);
    EXPECT_TRUE(contains(outcome.error, part));
    EXPECT_EQ(occurrences(outcome.error, part), 1) << outcome.error;
  }

  const Scratch scratch;
  std::map<std::string, std::string> options{
      {"--config", scratch.write("ds_config.json", R"({"train_batch_size": 12,
          "train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}})")},
      {"--model", source_file("tests/reference/model")},
      {"--data", source_file("tests/reference/text.txt")},
      {"--metrics", scratch / "metrics.jsonl"},
      {"--steps", "6"}};
};

TEST_F(CommandTrain, TheOnlyRankOfAnMpiJobGetsAllTheCores) {
  if (!has_mpi()) GTEST_SKIP();
  const auto threads_under = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"-u", "OMP_NUM_THREADS"});
    words.insert(words.end(), {DEEPSHARD_PROGRAM_DIR "/deepshard", "train"});
    for (const auto& [name, value] : options) words.insert(words.end(), {name, value});
    const Outcome outcome = run_program("/usr/bin/env", words);
    std::smatch found;
    EXPECT_TRUE(std::regex_search(outcome.out, found, std::regex(R"(threads per rank: \d+)")));
    return found.str();
  };
  EXPECT_EQ(threads_under({DEEPSHARD_MPIEXEC, "-n", "1", "--bind-to", "none"}), threads_under({}));
}

TEST_F(CommandTrain, FollowsARecordedRun) {
  const auto folder = source_file("tests/reference/cases/z2_adamw_warmup_linear_accum");
  options["--config"] = folder / "ds_config.json";
  const auto expected = read_json_lines(folder / "expected.jsonl");
  const auto rows = metrics(has_mpi() ? 2 : 1, {"--no-shuffle"});
  ASSERT_EQ(rows.size(), 6);
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const char* key : {"step", "loss", "lr", "grad_norm"}) {
      EXPECT_NEAR(rows[i][key], expected[i][key], 3e-5 * expected[i][key].get<double>()) << key;
    }
    EXPECT_GT(rows[i]["seconds"], 0);
  }
}

TEST_F(CommandTrain, TheFp8ExampleFollowsBf16AndPassesVerify) {
  options["--config"] = source_file("examples/fp8/ds_config.json");
  const std::vector<std::string> split{
      "--verify", "2", "--set", fmt::format("tensor_parallel.autotp_size={}", has_mpi() ? 2 : 1)};
  const auto rows = metrics(has_mpi() ? 2 : 1, split);
  const auto expected = metrics(1, {"--set", "deepshard.fp8.enabled=false"});
  ASSERT_EQ(rows.size(), expected.size());
  EXPECT_NE(rows[0]["grad_norm"], expected[0]["grad_norm"]);
  for (size_t i = 0; i < rows.size(); ++i)
    EXPECT_NEAR(rows[i]["loss"], expected[i]["loss"], 0.02 * expected[i]["loss"].get<double>());
}

TEST_F(CommandTrain, AdaScalesGainDoesNotDependOnTheRanks) {
  const auto alone = metrics(1, {"--set", "deepshard.adascale.enabled=true"});
  const auto rows = metrics(several(), {"--set", "deepshard.adascale.enabled=true"});
  ASSERT_EQ(rows.size(), alone.size());
  EXPECT_GT(rows.back().at("gain"), 1);
  for (size_t i = 0; i < rows.size(); ++i)
    EXPECT_NEAR(rows[i].at("gain"), alone[i].at("gain"), 1e-3);
}

TEST_F(CommandTrain, ShuffledEpochsAndTheHeldOutLossDoNotDependOnTheRanks) {
  options["--data"] = scratch.write("short", read_file(options["--data"]).substr(0, 32 * 36 + 1));
  options["--eval-fraction"] = "0.2";
  const auto alone = metrics(1);
  for (const char* transport : {"deepshard.transport=shared_memory", "deepshard.transport=mpi"}) {
    const auto rows = metrics(several(), {"--set", transport});
    ASSERT_EQ(rows.size(), alone.size());
    for (size_t i = 0; i < rows.size(); ++i) EXPECT_NEAR(rows[i]["loss"], alone[i]["loss"], 2e-5);
    EXPECT_NEAR(rows.back().at("eval_loss"), alone.back().at("eval_loss"), 2e-5);
    EXPECT_FALSE(rows.front().contains("eval_loss"));
  }
  EXPECT_EQ(metrics(1).back()["loss"], alone.back()["loss"]);
  EXPECT_NE(metrics(1, {"--seed", "1"}).back()["loss"], alone.back()["loss"]);
}

TEST_F(CommandTrain, OnlyRankZeroPrintsAndInPlainLines) {
  const Outcome outcome = train(several());
  EXPECT_EQ(occurrences(outcome.out, "AdamW"), 1) << outcome.out;
  EXPECT_EQ(
      occurrences(outcome.out, R"(step 6/6  loss \d\.\d+  \d+ tokens/s  \d+ MiB  0:00 left\n)"), 1);
  EXPECT_EQ(outcome.out.find_first_of("\r\033"), std::string::npos);
  EXPECT_EQ(outcome.error, "");
  EXPECT_TRUE(contains(train(1, {"--progress", "bar"}).out, "[============] 6/6"));
}

TEST_F(CommandTrain, BadInputEndsAllRanksWithOneMessage) {
  expect_one_message("--data", scratch / "absent", "No such file");
  expect_one_message("--data", scratch.write("nothing", ""), "is empty");
  expect_one_message("--data", scratch.write("little", std::string(100, 'a')), "too short");
  expect_one_message("--config", scratch.write("bad.json", R"({"train_batch_size": 0})"),
                     "must be a whole number");
  expect_one_message("--steps", "many", "--steps:");
  expect_one_message("--metrics", options["--config"], "would overwrite");
  scratch.write("model/config.json", read_file(options["--model"] + "/config.json"));
  scratch.write("model/model.safetensors",
                read_file(options["--model"] + "/model.safetensors").substr(0, 9000));
  expect_one_message("--model", scratch / "model", "is damaged");
}

TEST_F(CommandTrain, ADivergedRunFails) {
  const Outcome outcome =
      train(1, {"--set", R"(optimizer={"type": "SGD", "params": {"lr": 1e30}})"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.error, "diverged"));
}

TEST_F(CommandTrain, ARunThatEndsOnBadParametersFails) {
  options["--steps"] = "1";
  const Outcome outcome =
      train(1, {"--set", R"(optimizer={"type": "Adam", "params": {"lr": 1e300}})"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.error, "diverged"));
}

TEST_F(CommandTrain, FillsWhatATrainersConfigLeavesOpen) {
  options["--config"] = scratch.write("auto.json", R"({"train_batch_size": "auto",
      "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}}, "scheduler": {"type": "WarmupDecayLR", "params":
      {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})");
  options["--steps"] = "010";
  const auto rows = metrics(1);
  ASSERT_EQ(rows.size(), 10);
  EXPECT_NEAR(rows[2]["lr"], 2e-5, 1e-12);
}

TEST_F(CommandTrain, TensorParallelRecomputationGivesTheSameRun) {
  if (!has_mpi()) GTEST_SKIP();
  options["--eval-fraction"] = "0.01";
  const auto alone = metrics(1);
  const auto rows = metrics(4, {"--set", "tensor_parallel.autotp_size=2", "--set",
                                "activation_checkpointing.partition_activations=true", "--set",
                                "deepshard.activation_offload_path=" + scratch / "spill"});
  ASSERT_EQ(rows.size(), alone.size());
  for (size_t i = 0; i < rows.size(); ++i) EXPECT_NEAR(rows[i]["loss"], alone[i]["loss"], 2e-5);
  EXPECT_NEAR(rows.back().at("eval_loss"), alone.back().at("eval_loss"), 2e-5);
  expect_one_message("--set", "tensor_parallel.autotp_size=3", "must divide the model's 4 heads");
}

TEST_F(CommandTrain, VerifiesStageThreeAndEvaluatesAnUnevenRemainder) {
  options["--eval-fraction"] = "0.004";
  const auto alone = metrics(1);
  const std::vector<std::string> sharded{
      "--verify", "2",
      "--set",    "deepshard.transport=mpi",
      "--set",    R"(zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0})"};
  EXPECT_TRUE(contains(train(several(), sharded).out, "verified: the first 2 steps"));
  EXPECT_NEAR(read_json_lines(options.at("--metrics")).back().at("eval_loss"),
              alone.back().at("eval_loss"), 2e-5);
}

TEST_F(CommandTrain, ADynamicLossScaleMayTakeManyStepsToSettle) {
  options["--steps"] = "30";
  const auto rows = metrics(
      1, {"--seq-len", "4", "--set", R"(fp16={"enabled": true, "initial_scale_power": 38})"});
  ASSERT_EQ(rows.size(), 30);
  EXPECT_EQ(rows[21]["skipped"], true);
  EXPECT_EQ(rows[2]["loss_scale"], 0x1p37);
  EXPECT_EQ(rows.back()["skipped"], false);
  options["--steps"] = "2";
  EXPECT_TRUE(
      contains(train(1, {"--verify", "2", "--fp16", "--set", "fp16.initial_scale_power=38"}).out,
               "nothing was verified"));
}

TEST_F(CommandTrain, RefusesARunThatCannotFit) {
  scratch.write("huge/config.json",
                R"({"model_type": "gpt2", "n_embd": 268435456, "n_head": 1, "n_positions": 32})");
  expect_one_message("--model", scratch / "huge", "this run needs about");
}

TEST(CommandConfig, ExplainsEstimatesAndChecksSeveralFiles) {
  const std::string file = source_file("examples/ds_config.json");
  const std::string explained = run_program("deepshard-config", {"explain", file, "--world-size",
                                                                 "2", "--steps", "90", "--bf16"})
                                    .out;
  for (const char* row :
       {R"(train_batch_size +8 +derived +launcher)", R"(params.lr +0.002 +line 6 +zero)",
        R"(total_num_steps +90 +"auto", line 10 +schedule)", R"(bf16.enabled +true +the command)",
        R"(params.eps +1e-08 +default)", R"(0.002 \| +\*+)"}) {
    EXPECT_EQ(occurrences(explained, row), 1) << row << explained;
  }
  const Outcome both =
      run_program("deepshard-config", {"validate", file, "absent.json", file, "--json"});
  EXPECT_EQ(both.status, 2);
  EXPECT_EQ(occurrences(both.out, R"("valid":true)"), 2);
  const Json plan =
      Json::parse(run_program("deepshard", {"estimate", "--config", file, "--parameters", "7e9",
                                            "--world-size", "100", "--json"})
                      .out);
  EXPECT_NEAR(plan["device"]["optimizer"], 8 * 7e9 / 100, 1e7);
}

TEST_F(CommandTrain, AStockConfigDrawsOnlyTheNoteThatMatters) {
  options["--config"] = scratch.write("stock.json", R"({
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto"}},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": true},
      "contiguous_gradients": true, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": true},
    "gradient_clipping": "auto", "train_batch_size": "auto"})");
  const auto validate = [&](const std::string& flag) {
    return run_program("deepshard-config", {"validate", options["--config"], flag}).out;
  };
  for (const std::string& output : {train(1).out, validate("--strict")}) {
    EXPECT_EQ(occurrences(output, "stock.json.*(note|warning): "), 1) << output;
    EXPECT_TRUE(contains(output, "offload_optimizer.device: has no effect on a CPU"));
  }
  EXPECT_GT(occurrences(train(1, {"--verbose"}).out, "note: "), 10);
  EXPECT_EQ(occurrences(validate("--verbose"), "note: "),
            Json::parse(validate("--json"))["findings"].size());
}

TEST(CommandConfig, AnEstimateEndsWithAVerdict) {
  const Scratch scratch;
  const auto last_line = [&](const char* memory) {
    const std::string out =
        run_program("deepshard", {"estimate", "--config", scratch.write("empty.json", "{}"),
                                  "--model=gpt2", "--memory", memory})
            .out;
    return out.substr(out.rfind('\n', out.size() - 2) + 1);
  };
  EXPECT_TRUE(contains(last_line("100GB"), "verdict: it fits"));
  const std::string advice = last_line("4GB");
  for (const char* part :
       {"verdict: it does not fit", "--micro-batch, which is 8", "--seq-len 256 alone would fit"})
    EXPECT_TRUE(contains(advice, part));
  EXPECT_EQ(run_program("deepshard-config", {"validate", scratch / "empty.json"}).status, 0);
}

TEST(CommandValidate, ExitsByItsVerdict) {
  const Scratch scratch;
  const std::string file = scratch.write("c.json", "{\"train_batch_size\": 8,\n\"a\\\"\\n\": 1}");
  const auto validate = [&](std::vector<std::string> words) {
    words.insert(words.begin(), "validate");
    return run_program("deepshard", words);
  };
  EXPECT_EQ(validate({file}).status, 0);
  EXPECT_EQ(validate({file, "--strict"}).status, 1);
  EXPECT_EQ(validate({file, "--world-size", "3"}).status, 1);
  EXPECT_EQ(validate({scratch / "absent"}).status, 2);
  EXPECT_EQ(validate({}).status, 2);
  const Json answer = Json::parse(validate({file, "--json", "--world-size", "2"}).out);
  EXPECT_EQ(answer["valid"], true);
  EXPECT_EQ(answer["resolved"]["train_micro_batch_size_per_gpu"], 4);
  EXPECT_EQ(answer["findings"][0]["key"], "a\"\n");
  EXPECT_EQ(answer["findings"][0]["line"], 2);
}

TEST(CommandExample, TheRegressionLearns) {
  const Outcome outcome =
      run_program("deepshard_example", {source_file("examples/regression.json")}, several());
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(contains(outcome.error, "step 200: loss 0.0"));
}

TEST(CommandExample, TheGrusLossesAgreeAcrossStages) {
  const Outcome outcome = run_program(
      "deepshard_seq2seq", {source_file("examples/seq2seq/ds_config.json"), "10"}, several());
  const std::regex line(R"(loss (\S+), validation (\S+), +(\d+) KiB)");
  const std::vector<std::smatch> rows(
      std::sregex_iterator(outcome.out.begin(), outcome.out.end(), line), std::sregex_iterator());
  ASSERT_EQ(rows.size(), 8) << outcome.error;
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const int column : {1, 2})
      EXPECT_NEAR(std::stod(rows[i][column]), std::stod(rows[i / 4 * 4][column]), 2e-5);
    if (i % 4 > 0 && has_mpi()) {
      EXPECT_LT(std::stoi(rows[i][3]), std::stoi(rows[i - 1][3]));
    }
    EXPECT_LT(std::stod(rows[i][2]), 3);
  }
}

TEST_F(CommandTrain, APipelineNeedsOnlyTheConfigAndResumesWithoutIt) {
  if (!has_mpi()) GTEST_SKIP();
  options["--model"] = "llama-nano";
  options["--eval-fraction"] = "0.1";
  const std::vector<Json> whole = metrics(1);
  options["--output"] = scratch / "run";
  const Outcome outcome = train(3, {"--set=pipeline.stages=3", "--set=pipeline.partition=time",
                                    "--save-every=3", "--verify=1"});
  EXPECT_TRUE(contains(outcome.out, "(stages - 1) / (micro-batches + stages - 1) is 25.0%"))
      << outcome.error;
  EXPECT_NEAR(read_json_lines(options["--metrics"]).back()["eval_loss"], whole.back()["eval_loss"],
              1e-5);
  options["--output"] = scratch / "fork";
  EXPECT_NEAR(
      metrics(2, {"--resume-from", checkpoints::list(scratch / "run").front()}).back()["loss"],
      whole.back()["loss"], 1e-5);
}

TEST(CommandExample, TheUNetLearnsAsAPipeline) {
  if (!has_mpi()) GTEST_SKIP();
  const Outcome outcome = run_program(
      "deepshard_unet_pipeline", {source_file("examples/unet/ds_config_pipeline.json"), "30"}, 2);
  std::smatch found;
  ASSERT_TRUE(std::regex_search(outcome.out, found, std::regex(R"(accuracy (\S+)%)")))
      << outcome.error;
  EXPECT_GT(std::stod(found[1]), 85);
}

TEST(CommandExample, TheRevNetLearnsAsItsResNetDoesInLessMemory) {
  const Outcome outcome =
      run_program("deepshard_revnet", {source_file("examples/revnet/ds_config.json"), "40"});
  std::smatch found;
  ASSERT_TRUE(std::regex_search(
      outcome.out, found,
      std::regex(R"(accuracy (\S+), peak memory (\d+)[^]*accuracy (\S+), peak memory (\d+))")))
      << outcome.error;
  EXPECT_GT(std::stod(found[1]), 0.85);
  EXPECT_NEAR(std::stod(found[1]), std::stod(found[3]), 0.05);
  EXPECT_LT(std::stoi(found[2]), std::stoi(found[4]));
}

TEST(CommandExample, TheUNetLearnsAlikeWithAndWithoutRecomputation) {
  const Outcome outcome =
      run_program("deepshard_unet", {source_file("examples/unet/ds_config.json"), "30"});
  std::smatch found;
  ASSERT_TRUE(std::regex_search(
      outcome.out, found,
      std::regex(R"(accuracy (\S+), peak memory (\d+)[^]*accuracy (\S+), peak memory (\d+))")))
      << outcome.error;
  EXPECT_EQ(found[1], found[3]);
  EXPECT_GT(std::stod(found[1]), 0.85);
  EXPECT_LT(std::stoi(found[2]), std::stoi(found[4]));
}

}  // namespace
}  // namespace deepshard::testing
