#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/models/config_reader.h>

namespace deepshard::models {

/// The settings of rotary position embeddings (RoPE). Scaling lowers their frequencies, to reach
/// longer texts.
struct RopeConfig {
  enum class Scaling { none, linear, llama3, yarn, longrope };

  int64_t size = 0;  ///< how many of a head's first features rotate
  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  int64_t original_positions = 0;
  double amplitude = 1;  ///< Transformers' attention_factor
  /// llama3 and yarn slow the frequencies that turn fewer times than `low_turns` within the
  /// original positions, keep those that turn more often than `high_turns`, and blend the rest.
  double low_turns = 1;
  double high_turns = 32;
  bool truncate = true;  ///< yarn rounds both limits to whole features
  /// longrope divides each frequency by a factor. A text that exceeds the original positions takes
  /// the long factors, for all its tokens.
  std::vector<float> short_factors{};
  std::vector<float> long_factors{};

  bool operator==(const RopeConfig&) const = default;
};

/// Says where a config.json keeps one set of rotary settings, and what they apply to.
struct RopeKeys {
  std::string block;
  std::string theta;  ///< the older key, outside the block
  int64_t head_dim;
  int64_t positions;
  bool is_phi3 = false;  ///< it may rotate part of a head, and has older names for longrope
  bool is_per_layer_type = false;  ///< as in Gemma 3
};

RopeConfig read_rope(const ConfigReader& in, const RopeKeys& keys);

/// Returns the cosines and the signed sines, as [2, rows, 1, length, size], computed in fp32.
/// `positions` is [1, length]. Only longrope reads `text_lengths`, which is the length of each
/// token's text, and broadcasts to [rows, length].
at::Tensor rope_table(const RopeConfig& c, const at::Tensor& positions,
                      const at::Tensor& text_lengths);

/// Rotates queries or keys of [rows, heads, length, head_dim].
at::Tensor apply_rope(const at::Tensor& heads, const at::Tensor& table);

}  // namespace deepshard::models
