#include <deepshard/models/decoder_config.h>
#include <fmt/format.h>

namespace deepshard::models {
namespace {

double real(int64_t size) { return static_cast<double>(size); }

/// Returns one layer for all `outputs` if there is one name, and otherwise a layer for each.
std::vector<LinearShape> fused_or_apart(const std::vector<std::string>& names, int64_t inputs,
                                        const std::vector<int64_t>& outputs, bool has_bias) {
  if (names.size() == 1) return {{names[0], inputs, outputs, has_bias, false}};
  std::vector<LinearShape> linears;
  linears.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i)
    linears.push_back({names[i], inputs, {outputs[i]}, has_bias, false});
  return linears;
}

double norms_per_block(const ModuleNames& names) {
  const std::array all{names.norm_before_attention, names.norm_after_attention,
                       names.norm_before_mlp, names.norm_after_mlp};
  return real(std::ssize(all) - std::ranges::count(all, ""));
}

double mixtures_of(const DecoderConfig& c) {
  return real(std::ranges::count(c.blocks, true, &DecoderConfig::Block::has_experts));
}

void add_base_weights(const DecoderConfig& c, engine::ModelShape& shape) {
  const double layers = real(c.layers());
  const double width = real(c.width);
  const double table = real(c.vocabulary) * width;
  const double per_norm = c.norm == NormKind::layer ? 2 : 1;
  auto& weights = shape.weights;
  weights = {{table, 1, true, 0},
             {real(c.positions) * width, c.names.position_embedding.empty() ? 0.0 : 1.0, false, 1},
             {width, per_norm * norms_per_block(c.names) * layers, false},
             {width, per_norm, false, -2},
             {table, c.tied ? 0.0 : 1.0, true, -1}};
  const double mixtures = mixtures_of(c);
  const double experts = real(c.experts) * real(c.expert_inner) * width;
  weights.push_back({real(c.experts) * width, mixtures, false});
  for (const double elements : {2 * experts, experts})
    weights.push_back({.elements = elements, .count = mixtures, .split = false, .experts = true});
  for (const auto& [branch, count] :
       {std::pair{c.attention_linears(), layers}, {c.mlp_linears(), layers - mixtures}}) {
    for (const LinearShape& linear : branch) {
      const double outputs = real(c10::sum_integers(linear.outputs));
      weights.push_back({real(linear.inputs) * outputs, count, true});
      if (linear.has_bias) weights.push_back({outputs, count, !linear.writes_residual});
    }
  }
  for (const int64_t heads : {c.heads, c.key_heads}) {
    const bool whole = c.qk_norm == QkNorm::whole;
    if (c.qk_norm != QkNorm::none)
      weights.push_back({real(c.head_dim * (whole ? heads : 1)), layers, whole});
  }
}

/// Freezes the base, and adds LoRA's matrices and what they save for backward.
void add_lora_weights(const DecoderConfig& c, const LoraConfig& lora, engine::ModelShape& shape) {
  for (auto& weight : shape.weights) weight.frozen = true;
  const double rank = real(lora.rank);
  for (const LinearShape& linear : c.all_linears()) {
    if (!lora.adapts(linear.name)) continue;
    shape.weights.push_back({rank * real(linear.inputs), 1, linear.writes_residual});
    shape.weights.push_back(
        {rank * real(c10::sum_integers(linear.outputs)), 1, !linear.writes_residual});
    shape.saved_replicated += rank / shape.layers;
    // Dropout saves its mask and its result.
    if (lora.dropout > 0)
      (linear.writes_residual ? shape.saved_split : shape.saved_replicated) +=
          2 * real(linear.inputs) / shape.layers;
  }
}

}  // namespace

std::vector<LinearShape> DecoderConfig::attention_linears() const {
  const int64_t keys = key_heads * head_dim;
  auto linears = fused_or_apart(names.qkv, width, {heads * head_dim, keys, keys}, qkv_bias);
  linears.push_back({names.attention_out, heads * head_dim, {width}, attention_out_bias, true});
  return linears;
}

std::vector<LinearShape> DecoderConfig::mlp_linears() const {
  auto linears =
      fused_or_apart(names.mlp_in, width, std::vector<int64_t>(gated ? 2 : 1, inner), mlp_bias);
  linears.push_back({names.mlp_out, inner, {width}, mlp_bias, true});
  return linears;
}

std::string DecoderConfig::module_name(int64_t block, const std::string& branch,
                                       const std::string& module) const {
  return fmt::format("{}{}.{}.{}.{}", names.prefix, names.blocks, block, branch, module);
}

std::vector<LinearShape> DecoderConfig::all_linears() const {
  std::vector<LinearShape> all;
  for (int64_t block = 0; block < layers(); ++block) {
    for (const auto& [branch, linears] :
         {std::pair{names.attention, attention_linears()}, {"mlp", mlp_linears()}}) {
      if (branch == "mlp" && blocks[block].has_experts) continue;
      for (const LinearShape& linear : linears)
        all.emplace_back(linear).name = module_name(block, branch, linear.name);
    }
  }
  return all;
}

engine::ModelShape shape_of(const DecoderConfig& c, int64_t sequence) {
  const double width = real(c.width);
  const double in_mixtures = mixtures_of(c) / real(c.layers());
  const double inner = real(c.inner) * (1 - in_mixtures);
  // Each chosen expert saves its input, its three inner activations and its result.
  const double routed =
      in_mixtures * real(c.experts_per_token) * (2 * width + 3 * real(c.expert_inner));
  const double queries = real(c.heads) * real(c.head_dim);
  const double keys = real(c.key_heads) * real(c.head_dim);
  const double scores = real(c.heads) * real(sequence);
  const double saved_per_norm = c.norm == NormKind::layer ? 2 : 3;
  const bool has_window = std::ranges::any_of(
      c.blocks, [&](const auto& block) { return block.window > 0 && block.window < sequence; });
  engine::ModelShape shape{
      .weights = {},
      .tied = c.tied ? real(c.vocabulary) * width : 0,
      .layers = real(c.layers()),
      .front = c.names.position_embedding.empty() ? 1 : 2,
      .width = width,
      .saved_replicated =
          (saved_per_norm * norms_per_block(c.names) + (c.training.residual_dropout > 0 ? 2 : 0)) *
              width +
          routed,
      .saved_split = 2 * queries + 2 * keys + (c.gated ? 4 : 2) * inner +
                     (c.qk_norm == QkNorm::none ? 0 : 2 * (queries + keys)),
      // With dropout, attention saves its full matrix, the mask and their product.
      .attention_weights = c.training.attention_dropout > 0 ? 3 * scores + queries : 0,
      .repeated_heads = 2 * (queries - keys),
      .unfused_attention = c.attention_cap > 0 ? 2 * scores
                           : has_window        ? real(sequence)
                                               : 0,
      .capped_attention = c.attention_cap > 0 ? 2 * scores : 0,
      .fused_replicated = (saved_per_norm - 2) * norms_per_block(c.names) * width,
      .fused_split = (c.gated ? inner : 0) + (c.qk_norm == QkNorm::per_head ? queries + keys : 0),
      .matmuls_replicated = 2 * width,
      .matmuls_split = 2 * queries + 2 * keys + (c.gated ? 2 : 1) * inner,
      .tiled_replicated = routed,
      .tiled_split = (c.gated ? 3 : 2) * inner,
      .logits = real(c.vocabulary)};
  add_base_weights(c, shape);
  if (c.training.lora) add_lora_weights(c, *c.training.lora, shape);
  return shape;
}

}  // namespace deepshard::models
