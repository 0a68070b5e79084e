#include <deepshard/config_schemas/keys.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

namespace deepshard::testing {
namespace {

using enum Finding::Severity;
using enum Finding::Kind;

Resolution resolved(const std::vector<std::string>& settings,
                    const ResolveOptions& options = {.world_size = 2}) {
  ConfigSource source = ConfigSource::from_text(R"({"train_batch_size": 8})");
  for (const std::string& setting : settings) source.set(setting);
  return resolve(source, options);
}

Verdict reports(const Resolution& resolution, Finding::Severity severity, Finding::Kind kind,
                std::string_view key, std::string_view part = "") {
  std::string all;
  for (const Finding& finding : resolution.findings) {
    if (finding.severity == severity && finding.kind == kind && finding.key == key) {
      return contains(finding.message, part);
    }
    all += describe(finding, "config") + "\n";
  }
  return ::testing::AssertionFailure() << "the findings are:\n" << all;
}

TEST(Config, DefaultsAreDeepSpeeds) {
  const Config config = resolved({"optimizer.type=AdamW"}).config;
  EXPECT_EQ(config.gradient_clipping, 1);
  EXPECT_EQ(config.optimizer.lr, 1e-3);
  EXPECT_EQ(config.optimizer.weight_decay, 0);
  EXPECT_EQ(config.zero.stage, 0);
  EXPECT_FALSE(config.activations.enabled);
  EXPECT_TRUE(resolved({"optimizer.type=adam"}).config.optimizer.adam_w_mode);
  EXPECT_EQ(resolved({"optimizer.type=Adagrad"}).config.optimizer.lr, 1e-2);
  EXPECT_EQ(resolved({"optimizer.type=Lion"}).config.optimizer.beta2, 0.999);
  EXPECT_EQ(resolved({"optimizer.type=Adam", "optimizer.params.torch_adam=true"})
                .config.optimizer.weight_decay,
            0.01);
  EXPECT_TRUE(resolved({"activation_checkpointing={}"}).config.activations.enabled);
}

TEST(Config, ValuesAreCoercedOrRefused) {
  EXPECT_EQ(resolved({"zero_optimization.reduce_bucket_size=2e8"}).config.zero.reduce_bucket_size,
            200'000'000);
  EXPECT_EQ(resolved({R"(zero_optimization.stage="2")"}).config.zero.stage, 2);
  EXPECT_FALSE(resolved({R"(bf16.enabled="false")"}).config.precision.bf16);
  for (const std::string bad : {"zero_optimization.stage=4", "zero_optimization.stage=0.5",
                                "bf16=true", "gradient_clipping=-1", "gradient_clipping=true",
                                "steps_per_print=1e30", "communication_data_type=bfloat16"}) {
    EXPECT_TRUE(reports(resolved({bad}), error, invalid, bad.substr(0, bad.find('=')), "must be"));
  }
}

TEST(Config, EveryKeyIsAppliedRefusedOrReported) {
  EXPECT_TRUE(reports(resolved({"zero_optimisation.stage=2"}), warning, unknown,
                      "zero_optimisation", "did you mean zero_optimization"));
  EXPECT_TRUE(reports(resolved({"optimizer.type=SGD", "optimizer.params.eps=1"}), warning, unknown,
                      "optimizer.params.eps", "SGD"));
  EXPECT_TRUE(reports(resolved({"tensorboard.enabled=true"}), warning, unsupported, "tensorboard"));
  EXPECT_TRUE(reports(resolved({"amp.enabled=true"}), error, unsupported, "amp"));
  EXPECT_TRUE(reports(resolved({"optimizer.type=Muon"}), error, unsupported, "optimizer.type"));
  const Resolution offload = resolved({"zero_optimization.cpu_offload=true"});
  EXPECT_TRUE(reports(offload, warning, deprecated, "zero_optimization.cpu_offload"));
  EXPECT_TRUE(reports(offload, note, idle, "zero_optimization.offload_optimizer.device"));
  EXPECT_TRUE(resolved({"fp16.enabled=false", "amp.enabled=false"}).valid());
}

TEST(Config, AutoComesFromTheCallerOrTheDefault) {
  const std::vector<std::string> settings{"optimizer.type=Adam", "optimizer.params.lr=auto",
                                          "scheduler.type=WarmupDecayLR",
                                          "scheduler.params.total_num_steps=auto"};
  EXPECT_TRUE(resolved(settings).valid());
  ResolveOptions training{.world_size = 2, .for_training = true};
  EXPECT_TRUE(
      reports(resolved(settings, training), error, invalid, "scheduler.params.total_num_steps"));
  training.auto_values = {{"scheduler.params.total_num_steps", "70"}};
  const Config config = resolved(settings, training).config;
  EXPECT_EQ(config.scheduler.total_steps, 70);
  EXPECT_EQ(config.optimizer.lr, 1e-3);
}

TEST(Config, AnyValueForAnyKeyEndsInAVerdict) {
  for (const config::Key& key : config::keys()) {
    for (const char* value :
         {"null", "true", "-1", "0.5", "1e300", "auto", "[]", "[[1], {}]", R"({"a": {}})"}) {
      std::vector<std::string> settings{"optimizer.type=Lamb", "scheduler.type=WarmupLR"};
      if (!key.only_for.empty()) {
        settings.push_back(std::string(key.path.substr(0, key.path.find('.'))) +
                           ".type=" + std::string(key.only_for.front()));
      }
      settings.push_back(std::string(key.path) + "=" + value);
      ASSERT_TRUE(Json::parse(resolved(settings).resolved_json).is_object()) << settings.back();
    }
  }
}

TEST(Config, TheReferencePageIsCurrent) {
  EXPECT_TRUE(read_file(source_file("docs/config-keys.md")) == config::reference_page())
      << "run: ./run exec deepshard keys > docs/config-keys.md";
}

}  // namespace
}  // namespace deepshard::testing
