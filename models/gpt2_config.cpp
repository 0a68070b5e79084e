#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/models/gpt2_config.h>

#include <algorithm>
#include <cmath>

namespace deepshard::models {
namespace {

using config::Json;

Activation read_activation(const ConfigReader& in) {
  using enum Activation;
  static const std::map<Json, Activation> known{
      {Json(), gelu_tanh},      {"gelu_new", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
      {"gelu_fast", gelu_tanh}, {"gelu", gelu},          {"relu", relu},
      {"silu", silu},           {"swish", silu}};
  const auto found = known.find(in["activation_function"]);
  if (found == known.end()) in.refuse("activation_function", "gelu_new, gelu, relu or silu");
  return found->second;
}

}  // namespace

engine::ModelShape shape_of(const Gpt2Config& c, int64_t sequence) {
  const auto real = [](int64_t size) { return static_cast<double>(size); };
  const double layers = real(c.n_layer);
  const double width = real(c.n_embd);
  const double inner = real(c.inner_width());
  const double table = real(c.vocab_size) * width;
  // With dropout, attention saves its full matrix, the mask and their product.
  const double attention = c.attn_pdrop > 0 ? 3 * real(c.n_head) * real(sequence) + width : 0;
  return {.weights = {{table, 1, true, 0},
                      {real(c.n_positions) * width, 1, false, 1},
                      {3 * width * width, layers, true},
                      {width * width, layers, true},
                      {width * inner, 2 * layers, true},
                      {3 * width, layers, true},
                      {inner, layers, true},
                      {width, 6 * layers, false},
                      {width, 2, false, -2},
                      {table, c.tie_word_embeddings ? 0.0 : 1.0, true, -1}},
          .tied = c.tie_word_embeddings ? table : 0,
          .layers = layers,
          .front = 2,
          .width = width,
          .saved_replicated = (c.resid_pdrop > 0 ? 6 : 4) * width,
          .saved_split = 4 * width + 2 * inner,
          .attention_weights = attention,
          .matmuls_replicated = 2 * width,
          .matmuls_split = 3 * width + inner,
          .logits = real(c.vocab_size)};
}

Gpt2Config gpt2_like(double parameters) {
  // Published models are about 128 times as wide as they are deep.
  const double width = 64 * std::max(1.0, std::round(std::cbrt(parameters * 128 / 12) / 64));
  const double vocabulary = std::clamp(std::floor(parameters / 3 / width), 1.0, 50257.0);
  const double body = std::max(0.0, parameters - (vocabulary + 1024) * width);
  const double layers = std::max(1.0, std::round(body / 12 / width / width));
  const double inner =
      std::max(1.0, std::round((body / layers - (4 * width + 9) * width) / (2 * width + 1)));
  const auto as_int = [](double size) { return static_cast<int64_t>(size); };
  return {as_int(layers), as_int(width), as_int(width / 64), 1024, as_int(vocabulary), 0, 0, 0,
          as_int(inner)};
}

const std::map<std::string, Gpt2Config>& gpt2_presets() {
  static const std::map<std::string, Gpt2Config> presets{
      {"gpt2-nano", {4, 128, 4, 64, 256, 0, 0, 0}},
      {"gpt2-mini", {6, 384, 6, 256, 256, 0, 0, 0}},
      {"gpt2", {12, 768, 12, 1024, 50257, 0, 0, 0}},
      {"gpt2-medium", {24, 1024, 16, 1024, 50257, 0, 0, 0}},
      {"gpt2-large", {36, 1280, 20, 1024, 50257, 0, 0, 0}},
      {"gpt2-xl", {48, 1600, 25, 1024, 50257, 0, 0, 0}}};
  return presets;
}

Json to_json(const Gpt2Config& c) {
  constexpr std::array kActivations{"gelu_new", "gelu", "relu", "silu"};
  constexpr int64_t kPublishedVocabulary = 50257;
  const Json end_of_text =
      c.vocab_size == kPublishedVocabulary ? Json(kPublishedVocabulary - 1) : Json();
  return Json{{"model_type", "gpt2"},
              {"architectures", Json::array({"GPT2LMHeadModel"})},
              {"n_layer", c.n_layer},
              {"n_embd", c.n_embd},
              {"n_head", c.n_head},
              {"n_positions", c.n_positions},
              {"vocab_size", c.vocab_size},
              {"n_inner", c.inner_width()},
              {"embd_pdrop", c.embd_pdrop},
              {"attn_pdrop", c.attn_pdrop},
              {"resid_pdrop", c.resid_pdrop},
              {"activation_function", kActivations[static_cast<size_t>(c.activation_function)]},
              {"layer_norm_epsilon", c.layer_norm_epsilon},
              {"initializer_range", c.initializer_range},
              {"scale_attn_weights", c.scale_attn_weights},
              {"scale_attn_by_inverse_layer_idx", c.scale_attn_by_inverse_layer_idx},
              {"tie_word_embeddings", c.tie_word_embeddings},
              {"bos_token_id", end_of_text},
              {"eos_token_id", end_of_text}};
}

void require_splits(const Gpt2Config& c, int64_t ranks) {
  if (c.n_head % ranks == 0 && c.inner_width() % ranks == 0) return;
  fail(
      "tensor_parallel.autotp_size is {}, but must divide the model's {} heads and its inner "
      "width, {}",
      ranks, c.n_head, c.inner_width());
}

Gpt2Config read_gpt2_config(const ConfigReader& in) {
  in.only("add_cross_attention", false);
  Gpt2Config c;
  in.size("n_layer", c.n_layer, ConfigReader::kMostLayers);
  in.size("n_embd", c.n_embd);
  in.size("n_head", c.n_head);
  in.size("n_positions", c.n_positions);
  // Transformers accepts these spellings too, and lets them win.
  in.size("num_hidden_layers", c.n_layer, ConfigReader::kMostLayers);
  in.size("hidden_size", c.n_embd);
  in.size("num_attention_heads", c.n_head);
  in.size("max_position_embeddings", c.n_positions);
  in.size("vocab_size", c.vocab_size);
  in.size("n_inner", c.n_inner);
  in.fraction("embd_pdrop", c.embd_pdrop);
  in.fraction("attn_pdrop", c.attn_pdrop);
  in.fraction("resid_pdrop", c.resid_pdrop);
  in.fraction("layer_norm_epsilon", c.layer_norm_epsilon);
  in.fraction("initializer_range", c.initializer_range);
  in.flag("scale_attn_weights", c.scale_attn_weights);
  in.flag("scale_attn_by_inverse_layer_idx", c.scale_attn_by_inverse_layer_idx);
  in.flag("tie_word_embeddings", c.tie_word_embeddings);
  c.activation_function = read_activation(in);
  if (c.n_embd % c.n_head != 0)
    in.refuse("n_head", fmt::format("a divisor of n_embd, {}", c.n_embd));

  return c;
}

}  // namespace deepshard::models
