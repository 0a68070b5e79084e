#include <ATen/ATen.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/models/layers.h>
#include <deepshard/models/model_source.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/storage/safetensors_writer.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {
namespace {

/// Builds the small chat model with its adapter, after changes to the adapter's files.
std::shared_ptr<models::LanguageModel> with_changed_adapter(
    const Json& changes, const std::function<void(storage::Tensors&)>& edit = {}) {
  const Scratch scratch;
  Json settings = Json::parse(read_file(chat_file("adapter/adapter_config.json")));
  settings.update(changes);
  scratch.write("adapter_config.json", settings.dump());
  storage::Tensors tensors =
      storage::read_safetensors(chat_file("adapter/adapter_model.safetensors"));
  if (edit) edit(tensors);
  std::vector<storage::LazyTensor> lazy;
  for (const auto& [name, tensor] : tensors)
    lazy.push_back({name, at::kFloat, tensor.sizes().vec(), [values = tensor] { return values; }});
  storage::write_safetensors(scratch / "adapter_model.safetensors", lazy);
  models::ModelSource source(chat_file("model"));
  source.add_adapter(models::Adapter::open(scratch / ""));
  return std::move(source).build();
}

TEST(Lora, RefusesAdaptersThatItWouldComputeWrongly) {
  for (const auto& [key, value] :
       Json::parse(R"({"use_dora": true, "bias": "all", "modules_to_save": ["lm_head"],
      "rank_pattern": {"q_proj": 4}, "init_lora_weights": "pissa", "peft_type": "IA3", "a_later_variant": 3})")
           .get<std::map<std::string, Json>>())
    EXPECT_TRUE(fails_with(key, [&] { with_changed_adapter({{key, value}}); }));
  EXPECT_TRUE(fails_with("calls for floats [32, 4]", [] { with_changed_adapter({{"r", 4}}); }));
  EXPECT_TRUE(fails_with("is not a target",
                         [] { with_changed_adapter({{"target_modules", {"q_proj"}}}); }));
}

// F9
TEST(Lora, RefusesAnAdapterThatWasSavedEmptyOrInPart) {
  const Json same = Json::object();
  EXPECT_TRUE(fails_with("holds no tensors",
                         [&] { with_changed_adapter(same, [](auto& all) { all.clear(); }); }));
  EXPECT_TRUE(fails_with("lacks layers.0.mlp.down_proj.lora_A", [&] {
    with_changed_adapter(same, [](auto& all) { all.erase(all.begin()); });
  }));
  EXPECT_TRUE(fails_with("Float [0]", [&] {
    with_changed_adapter(same, [](auto& all) { all.begin()->second = at::zeros({0}); });
  }));
}

// F10
TEST(Lora, RefusesTheHeadAndTheEmbedding) {
  for (const std::string target : {"lm_head", "embed_tokens"}) {
    EXPECT_TRUE(fails_with("may share one weight", [&] {
      models::ModelSource(chat_file("model")).add_lora({.targets = {"q_proj", target}});
    }));
  }
  EXPECT_TRUE(fails_with("lm_head", [] {
    with_changed_adapter(Json::object(), [](auto& all) {
      all["base_model.model.lm_head.lora_A.weight"] = at::zeros({2, 16});
    });
  }));
  EXPECT_TRUE(fails_with("choose among down_proj", [] {
    models::ModelSource(chat_file("model")).add_lora({.targets = {"c_attn"}});
  }));
}

TEST(Lora, FollowsPeftsOtherWaysToSayTheSame) {
  const at::Tensor ids = at::arange(12).unsqueeze(0);
  const at::Tensor expected = with_changed_adapter(Json::object())->logits(ids);
  EXPECT_FALSE(close(models::load(chat_file("model"))->logits(ids), expected, 1e-3));
  EXPECT_TRUE(
      identical(with_changed_adapter({{"target_modules", ".*_proj"}})->logits(ids), expected));
  EXPECT_TRUE(close(
      with_changed_adapter({{"use_rslora", true}, {"lora_alpha", 3 * std::sqrt(2)}})->logits(ids),
      expected, 1e-6));
}

/// One adapted layer, whose term is far smaller than the spacing of its outputs in bf16.
struct FaintAdapter : torch::nn::Module {
  FaintAdapter(const models::DecoderConfig& c, const models::LinearShape& shape, const Group& ranks)
      : sums_ranks(shape.writes_residual) {
    const models::LoraConfig lora{.rank = 4, .alpha = 4};
    layer = register_module("layer", std::make_shared<models::Projection>(c, shape, &lora, ranks));
    layer->named_parameters()["lora_B.weight"].detach().fill_(1e-4);
    if (shape.has_bias) layer->bias.detach().fill_(0.25);
  }

  /// Returns the share of the term that reaches the output, on average.
  at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor term = layer->lora_term(x);
    const at::Tensor change = layer->forward_with_addend(x, term).to(at::kFloat) -
                              layer->forward_with_addend(x, term * 0).to(at::kFloat);
    const at::Tensor whole =
        (sums_ranks ? parallel::sum(term, layer->group()) : term).to(at::kFloat);
    return (change * whole).sum() / whole.square().sum();
  }

  bool sums_ranks;
  std::shared_ptr<models::Projection> layer;
};

// F13
TEST(RanksLora, ASmallTermIsNotRoundedAway) {
  const int64_t parts = world().size() % 2 == 0 ? 2 : 1;
  for (const int variant : c10::irange(16)) {
    SCOPED_TRACE(variant);
    at::manual_seed(variant);
    models::DecoderConfig c;
    c.transposed = (variant & 1) != 0;
    c.training.shrinks_residual_weights = false;
    const models::LinearShape shape{"layer", 128, {256}, (variant & 2) != 0, (variant & 4) != 0};
    const Settings settings{"bf16.enabled=true",
                            fmt::format("tensor_parallel.autotp_size={}", parts),
                            fmt::format("deepshard.fp8.enabled={}", (variant & 8) != 0)};
    std::shared_ptr<FaintAdapter> model;
    Engine engine(
        [&](const Mesh& mesh) {
          (model = std::make_shared<FaintAdapter>(c, shape, mesh.tensor()))->to(test_device());
          return model;
        },
        config_with(settings), quiet());
    at::manual_seed(variant);
    const at::Tensor x =
        at::randn({512, shape.inputs / (shape.writes_residual ? parts : 1)}).to(at::kBFloat16);
    const at::NoGradGuard no_grad;
    EXPECT_NEAR(engine.forward(&FaintAdapter::forward, model, x).item<double>(), 1, 0.08);
  }
}

TEST(RanksLora, StartsAsTheBaseAndPassesVerifyWithDropoutInEveryPrecision) {
  const at::Tensor ids = at::arange(24).view({2, 12});
  for (const char* precision :
       {"bf16.enabled=false", "bf16.enabled=true", "deepshard.fp8.enabled=true"}) {
    Settings settings = stage_three() + Settings{precision, "optimizer.params.lr=0.01",
                                                 "activation_checkpointing={}"};
    if (world().size() % 2 == 0) settings.emplace_back("tensor_parallel.autotp_size=2");
    const Config config = resolve(config_with(settings), {.world_size = world().size()}).config;
    std::shared_ptr<models::LanguageModel> model;
    Engine engine(
        [&](const Mesh& mesh) {
          models::ModelSource source(chat_file("model"));
          source.add_lora({.rank = 2, .dropout = 0.2});
          source.cast_frozen_for(config.precision);
          (model = std::move(source).build(mesh.tensor()))->to(test_device());
          return model;
        },
        config_with(settings), quiet());
    model->set_recompute(true);
    std::vector<double> losses;
    for (int step = 0; step < 3; ++step) {
      engine.verify(&models::LanguageModel::loss, model, ids, ids);
      losses.push_back(engine.step()->loss);
    }
    const bool is_exact = !config.precision.bf16 && !config.fp8.enabled;
    EXPECT_NEAR(losses[0], models::load(chat_file("model"))->loss(ids, ids).item<double>(),
                is_exact ? 1e-5 : 0.1);
    EXPECT_NE(losses[2], losses[0]);
  }
}

}  // namespace
}  // namespace deepshard::testing
