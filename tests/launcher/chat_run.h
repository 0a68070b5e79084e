#pragma once

#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/launcher/saving_run.h>

namespace deepshard::testing {

/// `deepshard train` on the small chat model and its 18 conversations, in batches of 4.
class ChatRun : public SavingRun {
 protected:
  ChatRun() {
    data = chat_file("train.jsonl");
    scratch.write("config.json", recorded["config"].dump());
    std::filesystem::remove_all(scratch / "model");
    std::filesystem::copy(chat_file("model"), scratch / "model");
  }

  /// Trains for one epoch in the file's order, unless `more` says otherwise.
  Words tuning(const std::string& output, const Words& more = {}) const {
    Words words = command(output, 0, more);
    const auto steps = std::ranges::find(words, "--steps");
    words.erase(steps, steps + 2);
    const auto has = [&](const char* flag) {
      return std::ranges::any_of(more,
                                 [&](const std::string& word) { return word.starts_with(flag); });
    };
    if (!has("--epochs") && !has("--steps") && !has("--num_train_epochs"))
      words.insert(words.end(), {"--epochs=1", "--no-shuffle"});
    return words;
  }

  static std::string output_of(const Words& words, int count = 1) {
    const Outcome outcome = run_program("deepshard", words, ranks(count));
    EXPECT_EQ(outcome.status, 0) << outcome.error;
    return outcome.out;
  }

  static void expect_losses(const std::vector<Json>& rows, const Json& expected) {
    ASSERT_EQ(rows.size(), expected.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      EXPECT_NEAR(rows[i]["loss"], expected[i]["loss"], 2e-5) << i;
      EXPECT_NEAR(rows[i]["grad_norm"], expected[i]["grad_norm"],
                  1e-4 * expected[i]["grad_norm"].get<double>())
          << i;
    }
  }

  void patch(const std::string& file, const Json& changes) const {
    Json all = Json::parse(read_file(scratch / file));
    all.update(changes);
    scratch.write(file, all.dump());
  }

  const Json recorded = Json::parse(read_file(chat_file("expected.json")));
};

}  // namespace deepshard::testing
