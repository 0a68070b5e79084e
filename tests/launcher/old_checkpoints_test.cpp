// Each version in tests/saves was written by `deepshard train` in 6 steps on 4 ranks, with fp16,
// stage 3 and tensor groups of 2. Version 2 is LoRA on a Phi-3. Beside each are the metrics with
// which that version went on in fp32, on one rank. Never write these files anew. Version 3 is
// in tests/checkpoints/tensor_codec_test.cpp.
#include <deepshard/checkpoints/manifest.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>

namespace deepshard::testing {
namespace {

static_assert(checkpoints::kFormatVersion == 3, "a new version needs a fixture");

TEST(CommandOldCheckpoints, EveryVersionResumesAsItDid) {
  const std::filesystem::path folder = source_file("tests/saves");
  for (int64_t version = 1; version <= 2; ++version) {
    const std::string save = folder / fmt::format("version-{}", version);
    const std::string model = folder / (version == 1 ? "model" : "phi3");
    const Scratch scratch;
    const auto resume = [&](const char* precision) {
      const Outcome outcome = run_program(
          "deepshard", {"train", "--config", folder / "ds_config.json", "--model", model, "--data",
                        source_file("tests/reference/text.txt"), "--steps", "10", "--resume-from",
                        save, "--metrics", scratch / "metrics", "--set", precision});
      EXPECT_EQ(outcome.status, 0) << outcome.error;
      return read_json_lines(scratch / "metrics");
    };
    const auto expected = read_json_lines(save + ".jsonl");
    const auto rows = resume("fp16.enabled=false");
    ASSERT_EQ(rows.size(), expected.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      for (const char* key : {"step", "loss", "lr", "grad_norm"})
        EXPECT_NEAR(rows[i][key], expected[i][key], 3e-5 * expected[i][key].get<double>()) << key;
    }
    EXPECT_EQ(resume("fp16.enabled=true").at(0)["loss_scale"], 1024);
    std::vector<std::string> exporting{"export", save, scratch / "model"};
    if (version > 1) exporting.push_back("--base=" + model);
    EXPECT_EQ(run_program("deepshard", exporting).status, 0);
  }
}

}  // namespace
}  // namespace deepshard::testing
