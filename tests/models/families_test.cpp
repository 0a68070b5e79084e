#include <deepshard/tests/models/family_run.h>
#include <deepshard/tests/support/shared_scratch.h>

#include <random>

namespace deepshard::testing {
namespace families {
namespace {

/// Over the runs on 1 to 4 ranks, each family meets every ZeRO stage.
std::vector<Settings> layouts() {
  const Settings recompute{"activation_checkpointing.partition_activations=true"};
  const auto stage = [](int number) {
    return Settings{"zero_optimization.stage=" + std::to_string(number % 4)};
  };
  std::vector<Settings> all{stage(world().size()), stage(3) + recompute};
  if (world().size() > 1) all.push_back(stage(1) + in_replicated_stages() + recompute);
  if (world().size() > 1) all.push_back(stage(2) + in_sequence_groups(world().size()) + recompute);
  const Settings split{"tensor_parallel.autotp_size=2"};
  if (world().size() % 2 == 0) all.push_back(split + recompute);
  if (world().size() == 4) all.push_back(split + stage(0) + in_stages(2));
  return all;
}

models::Architecture patched(const std::string& name, const std::string& patch) {
  Json described = Json::parse(read_file(family_file(name + "/config.json")));
  described.merge_patch(Json::parse(patch));
  return models::Architecture(described);
}

}  // namespace
}  // namespace families

namespace {

TEST(Families, GiveTheLogitsOfTransformersAtOnceAndTokenByToken) {
  const at::NoGradGuard no_grad;
  const at::Tensor ids =
      at::tensor(families::recorded()["probe"].get<families::Ids>()).unsqueeze(0);
  const storage::Tensors expected = storage::read_safetensors(family_file("logits.safetensors"));
  ASSERT_EQ(expected.size(), 12);
  for (const auto& [name, logits] : expected) {
    SCOPED_TRACE(name);
    const auto model = models::load(family_file(name));
    EXPECT_LT((model->logits(ids)[0] - logits).abs().max().item<double>(), 1e-4);
    models::KVCache cache;
    for (int64_t end = 8; end <= ids.size(1); ++end) {
      EXPECT_TRUE(close(model->next_logits(ids.slice(1, cache.length, end), cache),
                        model->logits(ids.slice(1, 0, end)).select(1, -1), 1e-5))
          << end;
    }
  }
}

TEST(RanksFamilies, TrainAsTransformersAndPeftDoInEveryLayout) {
  bool packs = world().size() % 2 == 0;
  for (const std::string kind : {"full", "lora"}) {
    for (const auto& [name, rows] : families::recorded()[kind].items()) {
      for (const Settings& layout : families::layouts()) {
        SCOPED_TRACE(fmt::format("{} {} {}", kind, name, Json(layout).dump()));
        families::Trained(name, kind == "lora", layout).expect_steps(rows, 0, 3, {packs = !packs});
      }
    }
  }
}

TEST(RanksFamilies, TrainWithTheBalancingLossOfTransformersOverTheWholeStep) {
  const Settings balanced = Settings{"deepshard.router_aux_loss_coef=0.5"};
  const Settings divided = families::in_expert_groups(world().size());
  for (const auto& [name, rows] : families::recorded()["balanced"].items()) {
    SCOPED_TRACE(name);
    families::Trained(name, false, balanced + divided).expect_steps(rows, 0, 5, {});
    families::Trained(name, false,
                      balanced + divided + families::in_sequence_groups(world().size()))
        .expect_steps(rows, 0, 5, {.packs = true, .micro_batches = 3});
    families::Trained(name, false,
                      balanced + in_replicated_stages() + Settings{"zero_optimization.stage=1"})
        .expect_steps(rows, 0, 5, {.micro_batches = 2});
  }
}

TEST(RanksFamilies, FusedProjectionsAndAdaptersResumeInAnotherLayout) {
  const std::vector<Settings> layouts = families::layouts();
  for (const std::string kind : {"full", "lora"}) {
    const Json& rows = families::recorded()[kind]["phi3"];
    const std::string base = kind == "lora" ? "the base" : "";
    for (size_t i = 0; i < layouts.size(); ++i) {
      const SharedScratch scratch;
      families::Trained first("phi3", kind == "lora", layouts[i]);
      first.expect_steps(rows, 0, 2, {.packs = true});
      first.engine.save(scratch / "run", {.base = base});
      first.engine.wait_for_save();
      families::Trained second("phi3", kind == "lora", layouts[(i + 1) % layouts.size()]);
      if (!base.empty()) {
        EXPECT_TRUE(fails_with("leaves out the frozen parameters",
                               [&] { second.engine.load(scratch / "run"); }));
      }
      second.engine.load(scratch / "run", {.base = base});
      second.expect_steps(rows, 2, 5, {.packs = true});
    }
  }
}

// F5
TEST(Families, PackedExamplesDoNotSeeEachOther) {
  std::mt19937 draw(1);
  const auto loss_of = [](models::LanguageModel& model, const std::vector<Json>& examples,
                          bool packs) {
    const std::vector<at::Tensor> batch = families::batch_of(examples, packs);
    return model.loss_of_examples(batch[0], batch[1], batch[2]) * batch[2].ne(-100).sum();
  };
  for (const auto& entry : families::recorded()["full"].items()) {
    const auto model = models::load(family_file(entry.key()));
    std::vector<Json> examples = families::recorded()["examples"];
    std::ranges::shuffle(examples, draw);
    examples.resize(2 + draw() % 8);
    at::Tensor apart = at::zeros({});
    for (const Json& example : examples) apart = apart + loss_of(*model, {example}, true);
    for (const bool packs : {true, false})
      EXPECT_TRUE(close(loss_of(*model, examples, packs), apart, 1e-6)) << entry.key();
    const at::Tensor ids = at::zeros({1, 6}, at::kLong);
    EXPECT_TRUE(
        fails_with("neither fill", [&] { model->loss_of_examples(ids, at::tensor({2, 3}), ids); }));
  }
}

TEST(Families, RefuseByNameWhatTheyWouldGetWrong) {
  for (const auto& [family, patch, part] : std::vector<std::array<std::string, 3>>{
           {"llama", R"({"model_type": "mamba"})", "mamba"},
           {"mixtral", R"({"num_experts_per_tok": 13})", "num_experts_per_tok"},
           {"mixtral", R"({"hidden_act": "gelu"})", "hidden_act"},
           {"qwen3_moe", R"({"mlp_only_layers": "1"})", "mlp_only_layers"},
           {"llama", R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
           {"llama", R"({"rope_parameters": {"rope_type": "linear", "factor": null}})",
            "factor is absent"},
           {"llama", R"({"rope_parameters": {"llama_4_scaling_beta": 0.1}})",
            "llama_4_scaling_beta"},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama", R"({"hidden_act": "relu2"})", "hidden_act"},
           {"llama", R"({"auto_map": {"AutoModel": "own.Model"}})", "auto_map"},
           {"llama", R"({"architectures": ["OtherForCausalLM"]})", "OtherForCausalLM"},
           {"llama", R"({"eos_token_id": "2"})", "eos_token_id"},
           {"llama", R"({"num_key_value_heads": 3})", "a divisor"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "quantized"},
           {"llama", R"({"per_layer_config": {"0": {"hidden_act": "relu"}}})", "per_layer_config"},
           {"qwen2", R"({"layer_types": ["full_attention", "chunked_attention"]})", "layer_types"},
           {"qwen2", R"({"use_sliding_window": false})", "sliding_window"},
           {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
           {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", "a list of 2 numbers"},
           {"gemma2", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
           {"gemma3_text", R"({"attn_logit_softcapping": 50})", "attn_logit_softcapping"},
           {"gemma3_text", R"({"rope_parameters": {"rope_theta": 5}})", "rope_parameters"}})
    EXPECT_TRUE(fails_with(part, [&] { families::patched(family, patch); })) << patch;
}

TEST(Families, ReadTheSpellingsOfTransformers4Alike) {
  for (
      const auto& [family, patch] : std::map<std::string, std::string>{
          {"llama",
           R"({"rope_parameters": null, "rope_theta": 50, "rope_scaling": {"type": "yarn", "factor": 4,
                         "original_max_position_embeddings": 16}})"},
          {"qwen2", R"({"layer_types": null})"},
          {"smollm3", R"({"layer_types": null, "no_rope_layers": null})"},
          {"phi3",
           R"({"rope_parameters": null, "rope_theta": 100, "partial_rotary_factor": 0.5, "rope_scaling":
                        {"type": "su", "short_factor": [1.1, 1.5], "long_factor": [2, 5]},
                        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config", "AutoTokenizer": "a/b"}})"},
          {"gemma2",
           R"({"layer_types": null, "rope_parameters": null, "hidden_activation": null})"},
          {"gemma3_text",
           R"({"layer_types": null, "rope_parameters": null, "rope_local_base_freq": 20,
                               "rope_scaling": {"rope_type": "linear", "factor": 2}})"}})
    EXPECT_TRUE(families::patched(family, patch).config() ==
                families::patched(family, "{}").config())
        << family;
}

TEST(Families, YarnExtendsThePositions) {
  EXPECT_EQ(families::patched("llama", R"({"max_position_embeddings": 16})").config().positions,
            4 * 16);
}

TEST(Families, TheEstimateCountsEveryParameter) {
  for (const auto& entry : families::recorded()["full"].items()) {
    models::Architecture described = families::patched(entry.key(), "{}");
    described.add_lora({.rank = 3});
    double all = 0;
    double trained = 0;
    for (const at::Tensor& weight : described.make({})->parameters()) {
      all += static_cast<double>(weight.numel());
      trained += weight.requires_grad() ? static_cast<double>(weight.numel()) : 0;
    }
    EXPECT_EQ(described.shape(8).total(), all) << entry.key();
    EXPECT_EQ(described.shape(8).trained(), trained) << entry.key();
  }
}

}  // namespace
}  // namespace deepshard::testing
