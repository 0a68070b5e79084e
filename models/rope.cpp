#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/models/rope.h>
#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <set>

namespace deepshard::models {
namespace {

using Scaling = RopeConfig::Scaling;

class RopeReader {
 public:
  RopeReader(const ConfigReader& in, const RopeKeys& keys) : in_(in), keys_(keys) {}

  RopeConfig read() {
    refuse_unknown_keys();
    in_.positive(keys_.theta, c_.theta);
    in_.positive(key("rope_theta"), c_.theta);
    read_size();
    c_.scaling = read_scaling();
    if (c_.scaling == Scaling::none) return c_;
    if (c_.scaling == Scaling::linear || c_.scaling == Scaling::llama3) required("factor");
    if (c_.scaling != Scaling::linear) {
      c_.original_positions = keys_.positions;
      in_.size(key("original_max_position_embeddings"), c_.original_positions);
      if (!keys_.is_per_layer_type)
        in_.size("original_max_position_embeddings", c_.original_positions);
      c_.factor = static_cast<double>(keys_.positions) / static_cast<double>(c_.original_positions);
    }
    in_.positive(key("factor"), c_.factor);
    if (c_.scaling == Scaling::llama3) read_llama3();
    if (c_.scaling == Scaling::yarn) read_yarn();
    if (c_.scaling == Scaling::longrope) read_longrope();
    return c_;
  }

 private:
  std::string key(std::string_view name) const { return fmt::format("{}.{}", keys_.block, name); }

  std::string required(std::string_view name) const {
    if (in_[key(name)].is_null()) in_.refuse(key(name), "a number above 0");
    return key(name);
  }

  void refuse_unknown_keys() const {
    static const std::set<std::string> known{"rope_type",        "type",
                                             "rope_theta",       "partial_rotary_factor",
                                             "factor",           "original_max_position_embeddings",
                                             "low_freq_factor",  "high_freq_factor",
                                             "attention_factor", "beta_fast",
                                             "beta_slow",        "mscale",
                                             "mscale_all_dim",   "truncate",
                                             "finetuned",        "short_factor",
                                             "long_factor"};
    const config::Json& block = in_[keys_.block];
    if (!block.is_null() && !block.is_object()) in_.refuse(keys_.block, "an object or null");
    for (const auto& [name, value] : block.items()) {
      if (!known.contains(name) && !value.is_null())
        in_.refuse(key(name), "absent, as it is not supported");
    }
    in_.only("rope_interleaved", false);
  }

  void read_size() {
    double fraction = 1;
    for (const std::string& name :
         {std::string("partial_rotary_factor"), key("partial_rotary_factor")}) {
      if (!keys_.is_phi3) in_.only(name, 1);
      in_.fraction(name, fraction);
    }
    c_.size = static_cast<int64_t>(static_cast<double>(keys_.head_dim) * fraction);
    if (c_.size > 0 && c_.size % 2 == 0) return;
    if (fraction == 1)
      in_.refuse("head_dim", "even; by default it is hidden_size over num_attention_heads");
    in_.refuse(in_[key("partial_rotary_factor")].is_null() ? "partial_rotary_factor"
                                                           : key("partial_rotary_factor"),
               "an even number of a head's features");
  }

  Scaling read_scaling() const {
    const std::string name = key(in_[key("rope_type")].is_null() ? "type" : "rope_type");
    const config::Json& type = in_[name];
    if (type == "default" || (type.is_null() && in_[key("factor")].is_null())) return Scaling::none;
    if (type == "longrope" || (keys_.is_phi3 && (type == "su" || type == "yarn")))
      return Scaling::longrope;
    if (type == "linear") return Scaling::linear;
    if (type == "llama3") return Scaling::llama3;
    if (type == "yarn") return Scaling::yarn;
    in_.refuse(
        name, "default, linear, llama3, yarn or longrope, as no other rotary variant is supported");
  }

  void read_llama3() {
    in_.positive(required("low_freq_factor"), c_.low_turns);
    in_.positive(required("high_freq_factor"), c_.high_turns);
    if (c_.high_turns <= c_.low_turns) in_.refuse(key("high_freq_factor"), "above low_freq_factor");
  }

  void read_yarn() {
    // Transformers reads a 0 as absent.
    const auto optional = [&](const char* name, double otherwise) {
      if (in_[key(name)] != 0) in_.positive(key(name), otherwise);
      return otherwise;
    };
    c_.low_turns = optional("beta_slow", 1);
    c_.high_turns = optional("beta_fast", 32);
    if (keys_.is_per_layer_type) in_.only(key("truncate"), true);
    in_.flag(key("truncate"), c_.truncate);
    const auto growth = [&](double slope) {
      return 1 + 0.1 * slope * std::log(std::max(1.0, c_.factor));
    };
    const double above = optional("mscale", 0);
    const double below = optional("mscale_all_dim", 0);
    c_.amplitude = above > 0 && below > 0 ? growth(above) / growth(below) : growth(1);
    in_.positive(key("attention_factor"), c_.amplitude);
  }

  void read_longrope() {
    const auto factors = [&](const char* name) {
      const config::Json& list = in_[key(name)];
      const auto is_positive = [](const config::Json& value) {
        return value.is_number() && value > 0;
      };
      if (!list.is_array() || std::ssize(list) != c_.size / 2 ||
          !std::all_of(list.begin(), list.end(), is_positive))
        in_.refuse(key(name), fmt::format("a list of {} numbers above 0", c_.size / 2));
      return list.get<std::vector<float>>();
    };
    c_.short_factors = factors("short_factor");
    c_.long_factors = factors("long_factor");
    if (c_.factor > 1)
      c_.amplitude = std::sqrt(1 + std::log(c_.factor) / std::log(c_.original_positions));
    in_.positive(key("attention_factor"), c_.amplitude);
  }

  const ConfigReader& in_;
  const RopeKeys& keys_;
  RopeConfig c_;
};

/// Returns how much of each unscaled frequency stays, from 0 to 1.
at::Tensor kept_share(const RopeConfig& c, const at::Tensor& frequencies) {
  const double turns_per_radian =
      static_cast<double>(c.original_positions) / (2 * std::numbers::pi);
  if (c.scaling == Scaling::llama3)
    return ((frequencies * turns_per_radian - c.low_turns) / (c.high_turns - c.low_turns))
        .clamp(0, 1);
  // yarn blends by the features' indices, not by their turns.
  const auto size = static_cast<double>(c.size);
  const auto index_of = [&](double turns) {
    return size * std::log(turns_per_radian / turns) / (2 * std::log(c.theta));
  };
  const double first =
      std::max(0.0, c.truncate ? std::floor(index_of(c.high_turns)) : index_of(c.high_turns));
  const double last =
      std::min(size - 1, c.truncate ? std::ceil(index_of(c.low_turns)) : index_of(c.low_turns));
  const at::Tensor indices = at::arange(c.size / 2, frequencies.options());
  return 1 - ((indices - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
}

at::Tensor frequencies_of(const RopeConfig& c, at::Device where, const at::Tensor& text_lengths) {
  const at::Tensor periods =
      at::pow(c.theta, at::arange(0, c.size, 2, at::device(where).dtype(at::kFloat)) / c.size);
  if (c.scaling == Scaling::longrope) {
    const at::Tensor factors =
        at::where(text_lengths.gt(c.original_positions).unsqueeze(-1),
                  at::tensor(c.long_factors).to(where), at::tensor(c.short_factors).to(where));
    return (factors * periods).reciprocal();
  }
  at::Tensor plain = periods.reciprocal();
  if (c.scaling == Scaling::none) return plain;
  if (c.scaling == Scaling::linear) return plain / c.factor;
  const at::Tensor kept = kept_share(c, plain);
  return (1 - kept) * plain / c.factor + kept * plain;
}

}  // namespace

RopeConfig read_rope(const ConfigReader& in, const RopeKeys& keys) {
  return RopeReader(in, keys).read();
}

at::Tensor rope_table(const RopeConfig& c, const at::Tensor& positions,
                      const at::Tensor& text_lengths) {
  const at::Tensor angles =
      positions.to(at::kFloat).unsqueeze(-1) * frequencies_of(c, positions.device(), text_lengths);
  const at::Tensor sines = angles.sin();
  const at::Tensor table =
      at::stack({angles.cos().repeat({1, 1, 2}), at::cat({-sines, sines}, -1)}).unsqueeze(2);
  return c.amplitude == 1 ? table : table * c.amplitude;
}

at::Tensor apply_rope(const at::Tensor& heads, const at::Tensor& table) {
  const int64_t size = table.size(-1);
  if (size < heads.size(-1)) {
    const auto parts = heads.split_with_sizes({size, heads.size(-1) - size}, -1);
    return at::cat({apply_rope(parts[0], table), parts[1]}, -1);
  }
  return kernels::rotate(heads, table);
}

}  // namespace deepshard::models
