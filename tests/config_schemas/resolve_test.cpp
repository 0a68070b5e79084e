#include <deepshard/config_schemas/keys.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/config_schemas/trainer.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

#include <random>
#include <regex>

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
  EXPECT_TRUE(reports(resolved({"wandb.enabled=true"}), warning, unsupported, "wandb"));
  EXPECT_TRUE(reports(resolved({"amp.enabled=true"}), error, unsupported, "amp"));
  EXPECT_TRUE(
      reports(resolved({"optimizer.type=OneBitAdam"}), error, unsupported, "optimizer.type"));
  const Resolution offload = resolved({"zero_optimization.cpu_offload=true"});
  EXPECT_TRUE(reports(offload, warning, deprecated, "zero_optimization.cpu_offload"));
  EXPECT_TRUE(reports(offload, note, idle, "zero_optimization.offload_optimizer.device"));
  EXPECT_TRUE(resolved({"fp16.enabled=false", "amp.enabled=false"}).valid());
}

TEST(Config, Fp8AndAdaScaleReportWhenTheyHaveNoEffect) {
  EXPECT_TRUE(reports(resolved({"deepshard.fp8.format=e4m3"}), warning, idle,
                      "deepshard.fp8.format", "enabled"));
  EXPECT_TRUE(reports(resolved({"deepshard.fp8.enabled=true", "deepshard.fp8.scaling=current",
                                "deepshard.fp8.amax_history_len=4"}),
                      note, idle, "deepshard.fp8.amax_history_len"));
  EXPECT_TRUE(
      reports(resolved({"deepshard.adascale.enabled=true", "train_micro_batch_size_per_gpu=8"},
                       {.world_size = 1}),
              warning, idle, "deepshard.adascale.enabled", "no variance"));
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

Resolution of_text(const std::string& text, const ResolveOptions& options = {}) {
  return resolve(ConfigSource::from_text(text), options);
}

TEST(Config, AllFindingsComeAtOnceWithTheirPlaceAndAFix) {
  const Resolution all = of_text(
      "{\"train_batch_size\": ${BATCH},\n \"stage\": 2, \"stage\": 3,\n\t\"fp16\": {\"enabled\": "
      "true, \"loss_scale_window\": 0, \"loss_scale\": 0},\n"
      "\"BF16\": {\"Enabled\": True}, \"tensorboard\": {\"job\": 1}}");
  EXPECT_TRUE(reports(all, error, invalid, "train_batch_size", "unfilled template placeholder"));
  EXPECT_TRUE(reports(all, error, syntax, "stage", "twice"));
  EXPECT_TRUE(reports(all, warning, unknown, "stage", "this belongs in zero_optimization"));
  EXPECT_TRUE(reports(all, error, invalid, "fp16.loss_scale_window", "needs more"));
  EXPECT_TRUE(reports(all, error, invalid, "bf16.enabled", "choose one"));
  EXPECT_TRUE(reports(all, warning, unknown, "BF16", "lower case"));
  EXPECT_TRUE(reports(all, warning, unknown, "tensorboard.job", "job_name"));
  const Finding typo =
      of_text("{\"train_batch_size\": 8,\n  \"\u00E9\": 1, \"gradient_cliping\": 1}").findings[0];
  EXPECT_EQ(illustrate(typo, "c.json"),
            "c.json:2:11: warning: gradient_cliping: is not a known key, and is ignored; did you "
            "mean gradient_clipping?\n"
            "    2 |   \"\u00E9\": 1, \"gradient_cliping\": 1}\n"
            "      |           ^~~~~~~~~~~~~~~~~~");
  EXPECT_TRUE(reports(resolved({"fp16.loss_scale=Infinity"}), error, invalid, "fp16.loss_scale",
                      "a number from 0"));
  EXPECT_FALSE(contains(
      illustrate(of_text("{\"\033[2J\": 1, \"train_batch_size\": 1}").findings[0], "c"), "\033"));
}

TEST(Config, AMisspelledHyperparameterIsAnErrorBecauseItsDefaultWouldTrain) {
  for (const auto& [key, hint] : std::vector<std::pair<std::string, std::string>>{
           {"optimizer.params.learning_rate", "optimizer.params.lr"},
           {"optimizer.params.wd", "weight_decay"},
           {"optimizer.params.max_grad_norm", "gradient_clipping"},
           {"scheduler.params.warmup_steps", "warmup_num_steps"}}) {
    const auto with = [&key](const std::string& assignment) {
      return resolved({"optimizer.type=AdamW", "scheduler.type=WarmupLR", key + assignment});
    };
    EXPECT_TRUE(reports(with("=0.1"), error, unknown, key, hint));
    EXPECT_NO_THROW(with("=null").require_valid("c.json"));
  }
}

TEST(Config, WarnsOfWhatDeepSpeedWouldRefuseButNotInTraining) {
  for (const auto& [setting, key] : std::vector<std::pair<std::string, std::string>>{
           {R"(train_batch_size="8")", "train_batch_size"},
           {"optimizer.type=SGD", "optimizer.type"},
           {"zero_optimization.offload_optimizer.device=CPU",
            "zero_optimization.offload_optimizer.device"},
           {"activation_checkpointing.contiguous_memory_optimization=true",
            "activation_checkpointing.contiguous_memory_optimization"},
           {"prescale_gradients=true", "prescale_gradients"},
           {"zero_optimization.allgather_bucket_size=7",
            "zero_optimization.allgather_bucket_size"}}) {
    const std::vector<std::string> settings{"optimizer.type=Adam", "zero_optimization.stage=2",
                                            setting};
    EXPECT_TRUE(reports(resolved(settings), warning, invalid, key, "but DeepSpeed"));
    EXPECT_FALSE(reports(resolved(settings, {.world_size = 2, .for_training = true}), warning,
                         invalid, key));
  }
}

TEST(Config, ReportsWhatHasNoEffectWhatSurprisesAndWhichRanksFit) {
  EXPECT_TRUE(reports(resolved({"activation_checkpointing.partition_activations=true"}), note, idle,
                      "activation_checkpointing.partition_activations", "autotp_size"));
  EXPECT_TRUE(reports(resolved({"optimizer.type=Adam", "optimizer.params.weight_decay=0.1"}), note,
                      defaulted, "optimizer.type", "as AdamW"));
  EXPECT_TRUE(reports(resolved({}), note, defaulted, "gradient_clipping", "1.0"));
  EXPECT_TRUE(reports(resolved({"scheduler.type=WarmupLR"}), note, defaulted, "scheduler.type",
                      "rate of 0"));
  EXPECT_TRUE(reports(resolved({"train_batch_size=12", "train_micro_batch_size_per_gpu=2"}, {}),
                      note, defaulted, "train_batch_size", "ranks: 1, 2, 3, 6"));
  EXPECT_TRUE(reports(resolved({"train_micro_batch_size_per_gpu=2", "gradient_accumulation_steps=2",
                                "tensor_parallel.autotp_size=4"},
                               {}),
                      note, defaulted, "train_batch_size", "ranks: 8"));
}

TEST(Config, TheTrainersFlagsFillAutoAndMayNotContradictTheFile) {
  const auto played = [](const config::TrainerFlags& flags) {
    ConfigSource source = ConfigSource::from_text(
        R"({"train_batch_size": "auto", "gradient_clipping": 2, "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})");
    ResolveOptions options{.world_size = 2, .for_training = true};
    config::apply_trainer_flags(flags, source, options);
    return resolve(source, options).config;
  };
  const Config usual = played({.steps = 50, .warmup_ratio = 0.1, .model_width = 101});
  EXPECT_EQ(usual.batch, (BatchSizes{16, 8, 1}));
  EXPECT_EQ(usual.scheduler.max_lr, 5e-5);
  EXPECT_EQ(usual.scheduler.warmup_steps, 5);
  EXPECT_EQ(usual.zero.reduce_bucket_size, 10201);
  EXPECT_EQ(usual.zero.prefetch_bucket_size, 9180);
  EXPECT_EQ(usual.zero.param_persistence_threshold, 1010);
  const Config chosen = played({{{"optimizer.params.lr", {"--lr", "0.5"}},
                                 {"bf16.enabled", {"--bf16", "true"}},
                                 {"gradient_accumulation_steps", {"--accumulation", "3"}}},
                                50});
  EXPECT_EQ(chosen.scheduler.max_lr, 0.5);
  EXPECT_TRUE(chosen.precision.bf16);
  EXPECT_EQ(chosen.batch.global, 48);
  EXPECT_TRUE(fails_with("--max-grad-norm asks for 1",
                         [&] { played({{{"gradient_clipping", {"--max-grad-norm", "1"}}}}); }));
}

std::string source_of(std::string_view folder) {
  std::string text;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(source_file(folder))) {
    const bool only_stores =
        entry.path().filename() == "keys.cpp" || entry.path().filename() == "config.h";
    if (entry.is_regular_file() && !only_stores) text += read_file(entry.path());
  }
  return text;
}

Resolution with_flag(const std::string& text, const std::string& key, const std::string& value) {
  ConfigSource source = ConfigSource::from_text(text);
  source.set("train_batch_size=8");
  ResolveOptions options{.world_size = 1};
  config::apply_trainer_flags({.given = {{key, {"--flag", value}}}}, source, options);
  return resolve(source, options);
}

TEST(Config, AFlagHidesNoFaultOfTheFile) {
  const std::string lr = "optimizer.params.lr";
  EXPECT_FALSE(with_flag(R"({"optimizer": {"type": "Adafactor"}})", lr, "0.1").valid());
  EXPECT_FALSE(
      with_flag(R"({"optimizer": {"type": "Adam", "params": {"lr": -1}}})", lr, "0.1").valid());
  EXPECT_TRUE(fails_with("warmup_max_lr", [&] {
    with_flag(R"({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1}}})", lr, "0.1");
  }));
  EXPECT_EQ(with_flag("{}", "optimizer.params.eps", "0.1").config.optimizer.lr, 5e-5);
}

TEST(Config, AFlagReachesAKeyInAnySpelling) {
  EXPECT_TRUE(with_flag(R"({"bfloat16": {"enabled": "AUTO"}})", "bf16.enabled", "true")
                  .config.precision.bf16);
  const Resolution upper = with_flag(R"({"Gradient_Clipping": "auto"})", "gradient_clipping", "3");
  EXPECT_TRUE(upper.valid());
  EXPECT_EQ(upper.config.gradient_clipping, 3);
}

TEST(Config, AMemoryBudgetIsASizeAndEnablesActivationCheckpointing) {
  const auto with = [](const std::string& size) {
    return resolved({"optimizer.type=Adam", "deepshard.memory_budget=" + size});
  };
  for (const auto& [text, bytes] : {std::pair{"6GB", 6e9},
                                    {"1.5 gib", 1610612736},
                                    {"2e9", 2e9},
                                    {R"("7000000")", 7e6},
                                    {"512MiB", 536870912},
                                    {"1TB", 1e12}}) {
    const Config config = with(text).config;
    EXPECT_EQ(config.activations.budget, bytes) << text;
    EXPECT_TRUE(config.activations.enabled);
    EXPECT_EQ(config.save_buffer_bytes, 0);
  }
  for (const char* text :
       {"6", "6G", "6 GBs", "-1GB", "GB", "80%", "infGB", "nanMB", "1e30GB", "true", "6,5GB"})
    EXPECT_FALSE(with(text).valid()) << text;

  std::mt19937_64 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const auto bytes = static_cast<double>(random() >> (15 + random() % 48));
    EXPECT_NEAR(config::parse_size(config::in_binary_units(bytes)).value_or(-1), bytes,
                bytes / 100);
  }
}

std::vector<Json> other_values(const config::Key& key) {
  using config::Type;
  if (key.type == Type::choice) return {key.choices.begin(), key.choices.end()};
  if (key.type == Type::boolean) return {true, false};
  if (key.type == Type::betas) return {Json::array({0.5, 0.5})};
  if (key.type == Type::groups) return {Json::parse(R"([{"match": "*"}])")};
  if (key.type == Type::folder || key.type == Type::text) return {"/scratch"};
  if (key.type == Type::names) return {Json::array({"barrier"})};
  if (key.type == Type::counts) return {Json::array({2})};
  if (key.type == Type::number) return {0.25, 2.5};
  if (key.type == Type::size) return {"6GB"};
  return {2, 3};
}

TEST(Config, EveryKeyIsConsumedByItsSubsystemOrCoveredByAFinding) {
  for (const config::Key& key : config::keys()) {
    if (key.type == config::Type::block) continue;
    SCOPED_TRACE(key.path);
    std::vector<std::string> base{"optimizer.type=Adam", "optimizer.params.adam_w_mode=true",
                                  "scheduler.type=WarmupLR"};
    if (!key.only_for.empty())
      base.push_back(fmt::format("{}.type={}", config::top_block(key.path), key.only_for.back()));
    const Config before = resolved(base).config;
    bool changes = false;
    bool reported = false;
    for (const Json& value : other_values(key)) {
      std::vector<std::string> settings = base;
      settings.push_back(fmt::format("{}={}", key.path, value.dump()));
      const Resolution after = resolved(settings);
      changes = changes || after.config != before;
      reported = reported || std::ranges::any_of(after.findings, [&](const Finding& f) {
                   return f.key == key.path && f.kind != defaulted;
                 });
    }
    EXPECT_TRUE(changes || reported);
    if (key.store.write == nullptr) continue;
    EXPECT_TRUE(changes);
    const std::regex use(fmt::format(R"((\.|::){}\b)", config::last_name(key.store.field)));
    EXPECT_TRUE(std::regex_search(source_of(key.subsystem), use))
        << key.subsystem << " never reads " << key.store.field;
  }
}

TEST(Config, TheSchemaIsCurrent) {
  EXPECT_TRUE(read_file(source_file("config_schemas/ds_config.schema.json")) ==
              config::json_schema())
      << "run: ./run exec deepshard schema > config_schemas/ds_config.schema.json";
}

TEST(Config, TheReferencePageIsCurrent) {
  EXPECT_TRUE(read_file(source_file("docs/reference/config-keys.md")) == config::reference_page())
      << "run: ./run exec deepshard keys > docs/reference/config-keys.md";
}

Resolution resolve_with(const std::vector<std::string>& settings) {
  ConfigSource source = ConfigSource::from_text(R"({"train_batch_size": 8})");
  for (const std::string& setting : settings) source.set(setting);
  return resolve(source, {.world_size = 1});
}

TEST(Resolve, KnowsTheKeysOfDeepSpeed0204AndRefusesOtherArithmetic) {
  const Resolution known = resolve_with(
      {R"(data_types.keep_in_fp32_modules=["router"])", "deterministic_mode=true",
       "disable_python_gc=true", R"(quantization={"subchannel": {"enabled": false}})",
       "checkpoint.universal_skip_expert_fp32=false",
       R"(zero_optimization={"reflow": {}, "compute_grad_norm": false, "parameter_alignment": true, "retain_gpu_grad_partition_until_step": true})",
       R"(tensor_parallel={"vocab_parallel_lm_head": true, "vocab_parallel_ce_backend": "liger", "vocab_parallel_embedding": true})",
       "compile.autoep_non_moe=true", "hybrid_engine.enable_graph_capture=true"});
  EXPECT_TRUE(known.valid());
  EXPECT_EQ(std::ranges::count(known.findings, Finding::Kind::unknown, &Finding::kind), 0);
  EXPECT_EQ(std::ranges::count(known.findings, "zero_optimization.reflow", &Finding::key), 1);
  EXPECT_TRUE(resolve_with({"data_types.keep_in_fp32_modules=auto"}).valid());
  for (const char* setting :
       {"quantization.subchannel.enabled=true", "quantization.subchannel.int8.enabled=true",
        "quantization.torchao.fp8.enabled=true", "hifloat8.enabled=true"})
    EXPECT_FALSE(resolve_with({setting}).valid()) << setting;
}

TEST(Resolve, SpacesAroundAValueOrAKeyDoNotCount) {
  EXPECT_EQ(
      resolve_with({R"(optimizer={"type": " AdamW ", "params": {" lr ": " 0.5", "eps": " auto "}})",
                    R"(bf16={"enabled": "true "})"})
          .resolved_json,
      resolve_with({R"(optimizer={"type": "AdamW", "params": {"lr": 0.5}})", "bf16.enabled=true"})
          .resolved_json);
}

}  // namespace
}  // namespace deepshard::testing
