#pragma once

#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>

namespace deepshard::testing {

/// `deepshard train` on a small model with dropout, shuffling and a warm-up.
class SavingRun : public ::testing::Test {
 protected:
  using Words = std::vector<std::string>;

  SavingRun() {
    scratch.write("model/config.json",
                  R"({"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 4,
        "n_positions": 16, "vocab_size": 256, "tie_word_embeddings": true})");
    scratch.write("config.json", R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2, "stage3_param_persistence_threshold": 0},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8}}})");
  }

  static constexpr int64_t kEndless = 1'000'000;

  static int ranks(int wanted) { return has_mpi() ? wanted : 1; }

  Words command(const std::string& output, int64_t steps, const Words& more = {}) const {
    Words words{"train",
                "--config",
                scratch / "config.json",
                "--model",
                scratch / "model",
                "--data",
                data,
                "--output",
                scratch / output,
                "--steps",
                std::to_string(steps),
                "--metrics",
                scratch / "metrics"};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }

  /// The same without --output.
  Words unsaved(int64_t steps, const Words& more = {}) const {
    Words words = command("", steps, more);
    words.erase(std::ranges::find(words, "--output"), std::ranges::find(words, "--steps"));
    return words;
  }

  /// The metrics, without the times.
  std::vector<Json> train(int count, const Words& words) const {
    const Outcome outcome = run_program("deepshard", words, ranks(count));
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    std::vector<Json> rows = read_json_lines(scratch / "metrics");
    for (Json& row : rows) row.erase("seconds");
    return rows;
  }

  static Verdict refuses(const std::string& part, const Words& words) {
    const Outcome outcome = run_program("deepshard", words);
    return outcome.status > 0 ? contains(outcome.error, part)
                              : ::testing::AssertionFailure() << "it ran: " << outcome.out;
  }

  /// The bytes of the ranks' files in the newest checkpoint.
  std::string state_of(const std::string& output) const {
    std::set<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch / output)) {
      if (entry.path().extension() == ".safetensors") files.insert(entry.path());
    }
    std::string bytes;
    for (const auto& file : files) {
      if (file.parent_path() == files.rbegin()->parent_path()) bytes += read_file(file);
    }
    EXPECT_FALSE(bytes.empty());
    return bytes;
  }

  const Scratch scratch;
  std::string data = source_file("tests/reference/text.txt");
};

}  // namespace deepshard::testing
