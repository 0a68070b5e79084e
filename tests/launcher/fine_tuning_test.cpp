// Fine-tuning on conversations, against what Transformers made of the same model and data. Labels
// such as F1 number the faults in docs/design/fine-tuning.md.
#include <deepshard/launcher/commands/text_codec.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/batches.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/launcher/chat_run.h>

#include <numeric>
#include <random>

namespace deepshard::testing {
namespace {

class CommandFineTuning : public ChatRun {};

// F1 and F6. The model pads with the token that ends a turn, and the last step has two examples.
TEST_F(CommandFineTuning, EverySplitAndLayoutGivesTheLossesOfTransformers) {
  const std::vector<std::pair<int, Words>> layouts{
      {1, {"--micro-batch=4", "--no-packing", "--verify=5"}},
      {1, {"--micro-batch=1", "--gradient_checkpointing", "True"}},
      {2, {"--micro-batch=2", "--no-packing", "--set=zero_optimization.stage=2"}},
      {4, {"--set=deepshard.transport=mpi", "--verify=5"}},
      {4, {"--no-packing", "--set=pipeline.stages=2", "--set=zero_optimization.stage=1"}},
      {3, {"--micro-batch=2", "--set=pipeline.stages=3", "--set=zero_optimization.stage=0"}}};
  for (auto [count, flags] : layouts) {
    if (count != ranks(count)) continue;
    SCOPED_TRACE(Json(flags).dump());
    flags.insert(flags.end(), {"--overwrite", "--eval-data", chat_file("test.jsonl")});
    const std::vector<Json> rows = train(count, tuning("run", flags));
    expect_losses(rows, recorded["full"]);
    EXPECT_NEAR(rows.at(0)["baseline_eval_loss"], recorded["baseline"], 1e-5);
    EXPECT_EQ(rows.back()["epoch"], 1);
  }
}

// F3
TEST_F(CommandFineTuning, ShowsWhatIsTrainedAndPreparesOnlyOnce) {
  data = scratch.write("a.csv", "prompt,completion\nHi,Hello\nBye,See you\n");
  const std::string first = output_of(tuning("run"), 2);
  EXPECT_TRUE(contains(first, "2 examples with"));
  EXPECT_TRUE(contains(first, "% are trained"));
  EXPECT_TRUE(
      contains(first, "  | Hi<|im_end|>\n  | <|im_start|>assistant\n  | [[Hello<|im_end|>]]"));
  EXPECT_TRUE(contains(first, "step 1/1  epoch 1.00/1"));
  const std::string started = "preparing the data: 0%";
  EXPECT_TRUE(contains(first, started));
  EXPECT_EQ(first.find(started), first.rfind(started));
  EXPECT_FALSE(contains(output_of(tuning("again")), started));
}

// F4
TEST_F(CommandFineTuning, ExamplesThatAreTooLongAreCountedAndNeverCut) {
  const Outcome refused = run_program("deepshard", tuning("run", {"--seq-len=60"}));
  EXPECT_EQ(refused.status, 1);
  for (const char* part :
       {"of the 18 examples", "train.jsonl:", "pass --seq-len", "--drop-long-examples"})
    EXPECT_TRUE(contains(refused.error, part));
  const int dropped = std::stoi(refused.error.substr(std::strlen("deepshard: error: ")));
  EXPECT_TRUE(contains(output_of(tuning("run", {"--seq-len=60", "--drop-long-examples"})),
                       fmt::format(", {} packed samples of up to 60 tokens", 18 - dropped)));
  EXPECT_TRUE(
      refuses("18 of the 18 examples", tuning("none", {"--seq-len=4", "--drop-long-examples"})));
}

// F2
TEST_F(CommandFineTuning, AnAnswerMustEndWhereGenerationStops) {
  patch("model/generation_config.json", {{"eos_token_id", 0}});
  EXPECT_TRUE(refuses("pass --eos-token '<|im_end|>'", tuning("run")));
  const std::string same =
      scratch.write("same.jinja", read_file(chat_file("model/chat_template.jinja")) + "{# ours #}");
  expect_losses(train(1, tuning("run", {"--eos-token=<|im_end|>", "--chat-template", same})),
                recorded["full"]);
  output_of({"export", scratch / "run", scratch / "tuned"});
  EXPECT_EQ(Json::parse(read_file(scratch / "tuned/generation_config.json"))["eos_token_id"],
            Json({2, 0}));
  EXPECT_EQ(read_file(scratch / "tuned/chat_template.jinja"), read_file(same));
}

// F7
TEST_F(CommandFineTuning, GenerateAddsNoSecondBosToken) {
  launcher::Progress silent(launcher::ProgressStyle::silent);
  launcher::PythonProcess python(silent);
  const models::ModelSource source(chat_file("model"));
  const auto files = data::TokenizerFiles::find(chat_file("model"), "");
  const auto chatting =
      launcher::TextCodec::of_tokenizer(files, source.architecture(), true, python);
  Json messages = read_json_lines(data).at(0)["messages"];
  messages.erase(messages.size() - 1);
  const std::vector<int64_t> prompt = chatting->encode_chat(messages);
  const std::vector<int64_t> trained = recorded["probe"];
  EXPECT_EQ(prompt, std::vector(trained.begin(), trained.begin() + std::ssize(prompt)));
  EXPECT_NE(recorded["labels"][prompt.size()], -100);
  const auto native =
      launcher::TextCodec::of_tokenizer(files, source.architecture(), false, python);
  for (const auto* codec : {&chatting, &native}) {
    const std::vector<int64_t> tokens = (*codec)->encode("<s>caf\xC3\xA9");
    EXPECT_EQ(tokens, (*codec)->encode("caf\xC3\xA9"));
    EXPECT_EQ((*codec)->decode(tokens, 1), "caf\xC3\xA9");
  }
}

TEST_F(CommandFineTuning, APreparedFolderTrainsWithoutPythonButOnlyItsOwnModel) {
  EXPECT_TRUE(contains(output_of({"prepare", "--model", scratch / "model", "--data", data,
                                  "--output", scratch / "ready"}),
                       "18 examples"));
  setenv("DEEPSHARD_PYTHON", "/nonexistent/python", 1);
  EXPECT_TRUE(refuses("pip install -r", tuning("run")));
  data = scratch / "ready";
  expect_losses(train(2, tuning("run")), recorded["full"]);
  std::filesystem::copy(small_llama() + "/tokenizer.json", scratch / "model",
                        std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(refuses("another tokenizer", tuning("other")));
  unsetenv("DEEPSHARD_PYTHON");
}

TEST_F(CommandFineTuning, EpochsResumeExactlyAndAlsoWithAnotherBatch) {
  const Words flags{"--eval-data", chat_file("test.jsonl"), "--eval_steps=4", "--save-every=7",
                    "--num_train_epochs=2.5"};
  const std::vector<Json> whole = train(2, tuning("run", flags));
  ASSERT_EQ(whole.size(), 13);
  for (const Json& row : whole)
    EXPECT_EQ(row.contains("eval_loss"), row["step"].get<int>() % 4 == 0 || row["step"] == 13);
  const auto saved = std::ranges::find_if(std::filesystem::directory_iterator(scratch / "run"),
                                          [](const auto& entry) {
                                            return entry.path().string().ends_with("-step-7");
                                          })
                         ->path();
  EXPECT_EQ(train(2, {"train", "--resume-from", saved, "--metrics", scratch / "metrics"}), whole);
  // Ten examples of the second epoch are left.
  const std::vector<Json> rest =
      train(1, {"train", "--resume-from", saved, "--metrics", scratch / "metrics", "--epochs=2",
                "--set=train_batch_size=3"});
  EXPECT_EQ(rest.size(), 7 + 4);
  EXPECT_EQ(rest.back()["epoch"], 2);
}

TEST_F(CommandFineTuning, TheBestCheckpointOutlivesKeepLast) {
  const std::vector<Json> rows = train(
      1, tuning("run", {"--eval-data", chat_file("test.jsonl"), "--epochs=12", "--keep-last=1",
                        "--save-every=5", "--set=optimizer.params.lr=0.05"}));
  const auto loss = [](const Json& row) { return row.value("eval_loss", 1e9); };
  const int best = std::ranges::min(rows, {}, loss)["step"];
  ASSERT_LT(best, 60) << "the run should overfit";
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(scratch / "run")), 2);
  EXPECT_TRUE(contains(output_of({"export", scratch / "run", scratch / "best", "--best"}),
                       fmt::format("step {} of", best)));
  EXPECT_TRUE(contains(output_of({"export", scratch / "run", scratch / "last"}), "step 60 of"));
  EXPECT_TRUE(refuses(
      "chosen on other held-out data",
      {"train", "--output", scratch / "run", "--resume", "--epochs=13", "--eval-data", data}));
  output_of({"train", "--output", scratch / "run", "--resume_from_checkpoint", "True",
             "--epochs=13", "--load_best_model_at_end", "True"});
  EXPECT_TRUE(contains(output_of({"export", scratch / "run", scratch / "chosen"}),
                       fmt::format("step {} of", best)));
  Json config = Json::parse(read_file(scratch / "model/config.json"));
  config["dtype"] = "float32";
  EXPECT_EQ(Json::parse(read_file(scratch / "best/config.json")), config);
}

// F5
TEST_F(CommandFineTuning, EpochsOfPlainTextsKeepThemApartAndWhole) {
  std::string lines;
  for (int i = 0; i < 30; ++i) lines += fmt::format("{{\"text\": \"The fox sees {}.\"}}\n", i);
  data = scratch.write("texts.jsonl", lines);
  EXPECT_TRUE(contains(output_of(tuning("run")), ", 30 packed samples"));
  EXPECT_TRUE(contains(output_of(tuning("stream", {"--steps=1", "--seq-len=8"})),
                       "they attend to each other"));
  data = scratch.write("rendered.jsonl", R"({"text": "<s>Hi"})" + lines.insert(0, "\n"));
  EXPECT_TRUE(refuses("would add a second", tuning("twice", {"--steps=1", "--seq-len=8"})));  // F7
  data = scratch.write("mixed.jsonl", lines + R"({"text": "a", "Prompt": "b", "completion": "c"})");
  EXPECT_TRUE(refuses("mixed.jsonl:32: it has a conversation", tuning("mixed", {"--steps=1"})));
}

// F2
TEST_F(CommandFineTuning, TheExportHasTheTemplateAndTheStopTokensOfTheTrainingData) {
  const auto exported = [&](const std::string& name, const Words& flags) {
    train(1, tuning(name, flags));
    output_of({"export", scratch / name, scratch / (name + "-export")});
    return data::TokenizerFiles::find(scratch / (name + "-export"), "");
  };
  scratch.write("model/generation_config.json", R"({"top_k": 3})");
  data = scratch.write("a.csv", "prompt,completion\nHi,Hello\n");
  const auto files =
      exported("plain", {"--chat-template=none", "--tokenizer", scratch / "model/tokenizer.json"});
  EXPECT_EQ(files.generation_config(), Json::parse(R"({"top_k": 3, "eos_token_id": [2]})"));
  EXPECT_EQ(exported("bare", {"--chat-template=none"}).chat_template(), "");

  output_of({"prepare", "--model", scratch / "model", "--data", data, "--chat-template=none",
             "--output", scratch / "ready"});
  EXPECT_TRUE(refuses("give both the same", tuning("run", {"--eval-data", scratch / "ready"})));
  data = scratch / "ready";
  EXPECT_TRUE(
      refuses("is prepared already", tuning("run", {"--eval-data", data, "--eos-token=<s>"})));
  patch("model/generation_config.json", {{"eos_token_id", 0}});
  EXPECT_TRUE(refuses("another chat template or eos_token_id", tuning("run")));
}

TEST_F(CommandFineTuning, TheBestCheckpointIsOneThatTheNewestDescendsFrom) {
  train(1, tuning("run", {"--eval-data", data, "--steps=4", "--eval-every=2", "--save-every=2"}));
  const Words again{"train",
                    "--output",
                    scratch / "run",
                    "--resume-from",
                    scratch / "run/0001-step-2",
                    "--set=optimizer.params.lr=3",
                    "--keep-last=1"};
  EXPECT_TRUE(contains(output_of(again), "after step 2; deepshard export --best"));
  EXPECT_TRUE(
      contains(output_of({"export", scratch / "run", scratch / "best", "--best"}), "step 2 of"));
  EXPECT_TRUE(
      contains(output_of(tuning("worse", {"--eval-data", data, "--set=optimizer.params.lr=3"})),
               "never fell below"));
}

TEST_F(CommandFineTuning, AStreamNamesTheLineEndsThatExamplesDrop) {
  const auto trained = [&](const std::string& text, const std::string& flag) {
    data = scratch.write("text.txt", text);
    std::filesystem::remove_all(scratch / "run");
    return output_of(tuning("run", {"--seq-len=2", "--steps=1", flag}));
  };
  EXPECT_TRUE(contains(trained("one\r\ntwo\r\nthree", "--seed=0"), "has Windows line ends"));
  EXPECT_FALSE(contains(trained("one\ntwo\nthree", "--seed=0"), "has Windows line ends"));
  trained("one\r\ntwo\r\nthree", "--packing");
  const std::string state = state_of("run");
  trained("one\ntwo\nthree", "--packing");
  EXPECT_TRUE(state_of("run") == state);
}

TEST_F(CommandFineTuning, AnEpochOfTextLeavesNoSampleOut) {
  // Without learning, an epoch's steps and an evaluation of the same samples have one mean.
  data = scratch.write("a.txt", read_file(source_file("tests/reference/text.txt")).substr(0, 300));
  for (const bool as_examples : {false, true}) {
    Words flags{"--epochs=1",
                "--seq-len=9",
                "--eval-data",
                data,
                "--set=optimizer.params.lr=0",
                "--set=train_batch_size=64",
                "--micro-batch=4",
                "--overwrite"};
    if (!as_examples) flags.emplace_back("--byte-tokens");
    const std::vector<Json> rows = train(2, tuning("run", flags));
    ASSERT_EQ(rows.size(), 1);
    EXPECT_NEAR(rows[0]["loss"], rows[0]["eval_loss"], 1e-5);
  }
}

TEST(Batches, EverySampleLandsInOneSlotWithinItsLimit) {
  std::mt19937 draw(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(draw() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t slots = up_to(6);
    const int64_t micro = up_to(5);
    launcher::Samples samples(up_to(slots * micro));
    std::iota(samples.begin(), samples.end(), 0);
    std::vector<int64_t> lengths(samples.size());
    for (int64_t& length : lengths) length = up_to(50);
    launcher::Workload work;
    work.layout = static_cast<launcher::Workload::Layout>(trial % 3);
    work.length_of = [&](int64_t sample) { return lengths[sample]; };
    launcher::Samples seen;
    for (const launcher::Samples& slot : launcher::divide_samples(samples, slots, micro, work)) {
      int64_t tokens = 0;
      for (const int64_t sample : slot) tokens += lengths[seen.emplace_back(sample)];
      ASSERT_LE(tokens, micro * std::ranges::max(lengths));
    }
    std::ranges::sort(seen);
    ASSERT_EQ(seen, samples);

    const launcher::Epochs epochs{up_to(40), up_to(9)};
    int64_t position = up_to(2 * epochs.samples);
    for (int64_t steps = epochs.steps_until(3, position); steps > 0; --steps)
      position += epochs.step_size(position);
    ASSERT_EQ(position, 3 * epochs.samples);
  }
}

}  // namespace
}  // namespace deepshard::testing
