#include <ATen/ops/dropout.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <deepshard/activation/checkpoint.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/models/block.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/random.h>

namespace deepshard::models {

/// The linear layers of the attention or of the MLP.
class DecoderBlock::Branch : public torch::nn::Module {
 public:
  Branch(const DecoderConfig& c, int64_t block, const std::string& name,
         const std::vector<LinearShape>& linears, const Group& ranks) {
    const std::optional<LoraConfig>& lora = c.training.lora;
    for (const LinearShape& shape : linears) {
      const bool adapts = lora && lora->adapts(c.module_name(block, name, shape.name));
      const auto layer = register_module(
          shape.name, std::make_shared<Projection>(c, shape, adapts ? &*lora : nullptr, ranks));
      (shape.writes_residual ? out_ : in_.emplace_back()) = layer;
    }
    for (const int64_t outputs : linears.front().outputs) fused_.push_back(outputs / ranks.size());
  }

 protected:
  /// Returns this rank's part of each projection of `x`, whether or not they are fused. With
  /// `is_local`, each rank has only its part of the tokens outside the branch.
  std::vector<at::Tensor> project_in(const at::Tensor& x, bool is_local) const {
    const at::Tensor shared =
        is_local ? parallel::gather_and_share(x, ranks()) : in_.front()->share_input(x);
    std::vector<at::Tensor> parts(in_.size());
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = in_[i]->lora_term(x, is_local);
    const kernels::cpu::SharedInputGuard packed_once(shared);
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = in_[i]->multiply(shared, parts[i]);
    return fused_.size() > 1 ? parts.front().split_with_sizes(fused_, -1) : parts;
  }
  at::Tensor project_out(const at::Tensor& x, bool is_local) const {
    if (is_local) return out_->forward_scattered(x, out_->lora_term(x));
    return out_->forward_with_addend(x, out_->lora_term(x));
  }
  const Group& ranks() const { return out_->group(); }

 private:
  std::vector<std::shared_ptr<Projection>> in_;
  std::shared_ptr<Projection> out_;
  std::vector<int64_t> fused_;  // this rank's outputs of the first layer
};

class DecoderBlock::Attention : public Branch {
 public:
  Attention(const DecoderConfig& c, int64_t block, const Group& group)
      : Branch(c, block, c.names.attention, c.attention_linears(), group),
        settings_(c.blocks[block]),
        head_dim_(c.head_dim),
        dropout_(c.training.attention_dropout),
        scale_(c.attention_scale / static_cast<double>(c.scales_by_layer ? block + 1 : 1)),
        cap_(c.attention_cap) {
    for (const auto& [name, heads] : {std::pair{"q_norm", c.heads}, {"k_norm", c.key_heads}}) {
      if (c.qk_norm == QkNorm::per_head)
        head_norms_.push_back(register_module(name, std::make_shared<Norm>(c, c.head_dim)));
      if (c.qk_norm == QkNorm::whole)
        whole_norms_.push_back(register_module(
            name, std::make_shared<SplitRmsNorm>(heads * c.head_dim, c.norm_epsilon, group)));
    }
  }

  at::Tensor forward(const at::Tensor& x, const ExampleLayout& layout,
                     const std::vector<at::Tensor>& ropes, KVCache::Layer* cache) const {
    const bool is_local = layout.split.tensor.size() > 1;
    const int64_t rows = layout.split.is_split() ? 1 : layout.rows;
    const int64_t length =
        layout.split.is_split() ? x.size(0) * layout.split.tensor.size() : layout.length;
    std::vector<at::Tensor> qkv = project_in(x, is_local);
    for (size_t i = 0; at::Tensor& part : qkv) {
      if (i < whole_norms_.size()) part = whole_norms_[i]->forward(part);
      part = part.view({rows, length, part.size(-1) / head_dim_, head_dim_});
      if (i < head_norms_.size()) part = head_norms_[i]->forward(part, &ranks());
      part = part.transpose(1, 2);
      if (i++ < 2 && settings_.rope >= 0) part = apply_rope(part, ropes[settings_.rope]);
    }
    const AttentionOptions how{is_training() ? dropout_ : 0, scale_, settings_.window, cap_,
                               ranks()};
    return project_out(attend(qkv[0], qkv[1], qkv[2], layout, how, cache), is_local);
  }

 private:
  DecoderConfig::Block settings_;
  int64_t head_dim_;
  double dropout_;
  double scale_;
  double cap_;
  // Each is empty, or has the norms of the queries and of the keys.
  std::vector<std::shared_ptr<Norm>> head_norms_;
  std::vector<std::shared_ptr<SplitRmsNorm>> whole_norms_;
};

class DecoderBlock::Mlp : public Branch {
 public:
  Mlp(const DecoderConfig& c, int64_t block, const Group& group)
      : Branch(c, block, "mlp", c.mlp_linears(), group), activation_(c.activation) {}

  at::Tensor forward(const at::Tensor& x, bool is_local) const {
    return project_out(combine(project_in(x, is_local)), is_local);
  }

 private:
  at::Tensor combine(const std::vector<at::Tensor>& parts) const {
    if (parts.size() == 1) return activate(parts[0]);
    if (activation_ == Activation::silu)
      return kernels::gated(kernels::Gate::silu, parts[0], parts[1]);
    if (activation_ == Activation::gelu_tanh)
      return kernels::gated(kernels::Gate::gelu_tanh, parts[0], parts[1]);
    return activate(parts[0]) * parts[1];
  }

  at::Tensor activate(const at::Tensor& x) const {
    if (activation_ == Activation::relu) return x.relu();
    if (activation_ == Activation::silu) return at::silu(x);
    return at::gelu(x, activation_ == Activation::gelu_tanh ? "tanh" : "none");
  }

  Activation activation_;
};

DecoderBlock::DecoderBlock(const DecoderConfig& c, int64_t index, const ModelGroups& groups)
    : Module(c.family + " block " + std::to_string(index)),
      dropout_(c.training.residual_dropout),
      jitter_(c.training.router_jitter),
      is_random_(dropout_ + jitter_ + c.training.attention_dropout > 0 ||
                 (c.training.lora && c.training.lora->dropout > 0)) {
  const auto norm = [&](const std::string& name) {
    return name.empty() ? nullptr : register_module(name, std::make_shared<Norm>(c, c.width));
  };
  before_attention_ = norm(c.names.norm_before_attention);
  attention_ =
      register_module(c.names.attention, std::make_shared<Attention>(c, index, groups.tensor));
  after_attention_ = norm(c.names.norm_after_attention);
  before_mlp_ = norm(c.names.norm_before_mlp);
  if (c.blocks[index].has_experts) {
    const auto stack = [&](int64_t rows, int64_t columns) {
      return random_matrix(c.experts * rows, columns, c.training.initializer_range)
          .view({c.experts, rows, columns});
    };
    const parallel::MixtureWeights full{
        random_matrix(c.experts, c.width, c.training.initializer_range),
        stack(2 * c.expert_inner, c.width), stack(c.width, c.expert_inner)};
    const parallel::MixtureOptions options{c.experts_per_token, c.normalizes_routing,
                                           c.training.aux_loss_coef};
    experts_ = register_module(
        "mlp", std::make_shared<parallel::MixtureOfExpertsImpl>(full, groups.expert, options));
  } else {
    mlp_ = register_module("mlp", std::make_shared<Mlp>(c, index, groups.tensor));
  }
  after_mlp_ = norm(c.names.norm_after_mlp);
}

at::Tensor DecoderBlock::feed_forward(const at::Tensor& x, const at::Tensor& real,
                                      const Group& token_ranks) const {
  if (mlp_) return mlp_->forward(x, token_ranks.size() > 1);
  const bool jitters = jitter_ > 0 && is_training();
  return experts_->forward(jitters ? x * at::empty_like(x).uniform_(1 - jitter_, 1 + jitter_) : x,
                           real, &token_ranks);
}

at::Tensor DecoderBlock::feed_forward_in_tiles(const at::Tensor& x,
                                               const ExampleLayout& layout) const {
  const at::Tensor real = experts_ ? layout.real_tokens(x.device()) : at::Tensor();
  std::vector<at::Tensor> tiles = tiles_of(x);
  if (tiles.size() == 1 || layout.before > 0) return feed_forward(x, real, layout.split.tensor);
  const std::vector<at::Tensor> reals =
      real.defined() ? tiles_of(real) : std::vector<at::Tensor>(tiles.size());
  for (size_t i = 0; i < tiles.size(); ++i)
    tiles[i] =
        checkpoint({.name = "a tile of " + name(), .selective = false}, &DecoderBlock::feed_forward,
                   this, tiles[i], reals[i], layout.split.tensor);
  return at::cat(tiles);
}

at::Tensor DecoderBlock::run(at::Tensor x, const ExampleLayout& layout,
                             const std::vector<at::Tensor>& ropes, KVCache::Layer* cache) const {
  // Ranks that hold different tokens need different random numbers.
  std::optional<parallel::ShardRandomness> of_sequence;
  std::optional<parallel::ShardRandomness> of_tensor;
  if (is_random_ && is_training()) {
    of_sequence.emplace(layout.split.sequence, x.device());
    of_tensor.emplace(layout.split.tensor, x.device());
  }
  const auto normed = [&](const std::shared_ptr<Norm>& norm, const at::Tensor& t) {
    return norm ? norm->forward(t, &layout.split.tensor) : t;
  };
  const auto finished = [&](const std::shared_ptr<Norm>& norm, const at::Tensor& branch) {
    return at::dropout(normed(norm, branch), dropout_, is_training());
  };
  const at::Tensor attended = finished(
      after_attention_, attention_->forward(normed(before_attention_, x), layout, ropes, cache));
  if (!before_mlp_) {
    x = x + attended;
    return x + finished(after_mlp_, feed_forward_in_tiles(x, layout));
  }
  const auto [sum, normed_sum] = before_mlp_->of_sum(attended, x, &layout.split.tensor);
  return sum + finished(after_mlp_, feed_forward_in_tiles(normed_sum, layout));
}

}  // namespace deepshard::models
