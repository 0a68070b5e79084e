// Step-by-step agreement with the runs in tests/reference, which were recorded from DeepSpeed.
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/data/dataset.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/ranks.h>
#include <gtest/gtest.h>

#include <numeric>

namespace deepshard::testing {
namespace {

namespace fs = std::filesystem;

/// Few of the recorded batch sizes divide by 3, so ranks take unequal shares and pass counts.
void expect_recorded_run(const fs::path& folder) {
  ConfigSource source(folder / "ds_config.json");
  const BatchSizes recorded = resolve(source, {.world_size = 2}).config.batch;
  source.set("train_batch_size=null")
      .set("gradient_accumulation_steps=2")
      .set("deepshard.transport=" + transport_name());
  const auto model = models::ModelSource(source_file("tests/reference/model")).build();
  model->to(test_device());
  Engine engine(model, source, quiet());
  model->set_recompute(engine.config().activations.enabled);
  const data::TokenStream data(
      "text", data::TokenFile::of_bytes(source_file("tests/reference/text.txt")), 32, 256);
  const double loss_tolerance = std::stod(read_file(folder / "tolerance.txt"));
  const double norm_tolerance = engine.config().precision.bf16 ? 0.2 : 3e-3;
  const int64_t shares = int64_t{2} * world().size();

  int64_t first = 0;
  for (const Json& row : read_json_lines(folder / "expected.jsonl")) {
    Update update{};
    for (int64_t share = world().rank(); share < shares; share += world().size()) {
      const int64_t begin = recorded.global * share / shares;
      std::vector<int64_t> samples(recorded.global * (share + 1) / shares - begin);
      std::iota(samples.begin(), samples.end(), first + begin);
      const data::Batch batch = data.read(samples);
      engine.backward(
          engine.forward(&models::LanguageModel::loss, model, batch.inputs, batch.targets),
          {.count = std::ssize(samples)});
      if (const StepResult result = engine.step()) update = *result;
    }
    first += recorded.global;
    ASSERT_EQ(update.step, row["step"]);
    SCOPED_TRACE(row.dump());
    ASSERT_NEAR(update.lr, row["lr"], 1e-6 * update.lr);
    ASSERT_NEAR(update.loss, row["loss"], loss_tolerance * update.loss);
    ASSERT_NEAR(update.grad_norm, row["grad_norm"], norm_tolerance * update.grad_norm);
  }
}

TEST(RanksReference, FollowsEveryRunRecordedFromDeepSpeed) {
  const fs::directory_iterator listing(source_file("tests/reference/cases"));
  const std::set<fs::path> folders(begin(listing), end(listing));
  EXPECT_EQ(folders.size(), 15);
  for (const fs::path& folder : folders) {
    SCOPED_TRACE(folder.filename());
    expect_recorded_run(folder);
  }
}

}  // namespace
}  // namespace deepshard::testing
