#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/models/lora.h>
#include <deepshard/models/rope.h>

namespace deepshard::models {

enum class Activation { gelu_tanh, gelu, relu, silu };
enum class NormKind { layer, rms, rms_from_zero };  // the last multiplies by 1 + weight
enum class QkNorm { none, per_head, whole };

/// The names of a family's modules in Hugging Face's files. An empty name means that the family has
/// no such module.
struct ModuleNames {
  std::string prefix = "model.";  ///< before every name but the head's
  std::string embedding = "embed_tokens";
  std::string position_embedding{};
  std::string blocks = "layers";
  std::string final_norm = "norm";

  std::string norm_before_attention = "input_layernorm";
  std::string norm_after_attention{};
  std::string norm_before_mlp = "post_attention_layernorm";
  std::string norm_after_mlp{};
  std::string attention = "self_attn";
  std::vector<std::string> qkv{"q_proj", "k_proj", "v_proj"};  ///< one name if they are fused
  std::string attention_out = "o_proj";
  std::vector<std::string> mlp_in{"gate_proj", "up_proj"};  ///< one name if fused, or not gated
  std::string mlp_out = "down_proj";
  std::string mixture = "mlp";
  /// Files store each expert's gate, up and down projection under these names.
  std::array<std::string, 3> expert_linears{"gate_proj", "up_proj", "down_proj"};

  bool operator==(const ModuleNames&) const = default;
};

/// One of a block's linear layers.
struct LinearShape {
  std::string name;  ///< within the attention or the MLP
  int64_t inputs;
  std::vector<int64_t> outputs;  ///< several if it fuses projections
  bool has_bias;
  bool writes_residual;  ///< tensor parallelism then splits its inputs, and otherwise its outputs
};

/// Describes a decoder-only transformer of any family. The defaults are Llama's.
struct DecoderConfig {
  struct Block {
    int64_t window = 0;  ///< how many tokens a query sees, including itself; 0 is all
    int64_t rope = 0;    ///< an index into `ropes`, or -1 for none
    bool has_experts = false;

    bool operator==(const Block&) const = default;
  };

  std::string family;
  ModuleNames names;
  std::vector<Block> blocks;
  std::vector<RopeConfig> ropes;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  int64_t inner = 0;
  int64_t positions = 0;
  int64_t vocabulary = 0;

  NormKind norm = NormKind::rms;
  double norm_epsilon = 1e-6;
  QkNorm qk_norm = QkNorm::none;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  double attention_scale = 1;
  bool scales_by_layer = false;  ///< block i also divides its scores by i + 1
  double attention_cap = 0;      ///< a soft cap, or 0 for none
  Activation activation = Activation::silu;
  bool gated = true;
  bool mlp_bias = false;
  int64_t experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_inner = 0;
  bool normalizes_routing = true;
  bool transposed = false;        ///< the linear layers' weights are [inputs, outputs]
  bool scales_embedding = false;  ///< by the root of the width
  bool tied = false;
  double logit_cap = 0;

  /// These settings do not change what given weights compute in eval mode.
  struct Training {
    double embedding_dropout = 0;
    double attention_dropout = 0;
    double residual_dropout = 0;
    double router_jitter = 0;
    double aux_loss_coef = 0;
    double initializer_range = 0.02;
    bool shrinks_residual_weights = false;  ///< at the start, since two of them add up per block
    int64_t padding_id = -1;                ///< its row gets no gradient; -1 for none
    std::optional<LoraConfig> lora{};

    /// Two configs are equal if they describe the same function.
    bool operator==(const Training& /*other*/) const { return true; }
  } training;

  bool operator==(const DecoderConfig&) const = default;

  int64_t layers() const { return std::ssize(blocks); }
  /// These list the projections that read the branch's input, and then the one that ends it.
  std::vector<LinearShape> attention_linears() const;
  std::vector<LinearShape> mlp_linears() const;
  /// Returns the name that Hugging Face's files give a module of a block.
  std::string module_name(int64_t block, const std::string& branch,
                          const std::string& module) const;
  /// Returns all the blocks' linear layers, under those names.
  std::vector<LinearShape> all_linears() const;
};

/// The ranks that split a model's parameters.
struct ModelGroups {
  ModelGroups() = default;
  // NOLINTBEGIN(google-explicit-constructor): either one describes the groups
  ModelGroups(Group tensor_group) : tensor(std::move(tensor_group)) {}
  ModelGroups(const Mesh& mesh) : tensor(mesh.tensor()), expert(mesh.expert()) {}
  // NOLINTEND(google-explicit-constructor)

  Group tensor;  ///< they split the heads, the inner width and the vocabulary
  Group expert;
};

/// Returns the sizes that the memory estimate needs, for samples of `sequence` tokens.
engine::ModelShape shape_of(const DecoderConfig& c, int64_t sequence);

}  // namespace deepshard::models
