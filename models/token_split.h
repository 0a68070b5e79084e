#pragma once

#include <deepshard/comm/group.h>

namespace deepshard::models {

/// Says how the ranks divide the tokens of a micro-batch. Its rows are laid end to end and padded,
/// and each rank of the sequence group takes an equal part. Around the norms, the ranks of a tensor
/// group divide that part again.
struct TokenSplit {
  /// Returns the split that the engine's forward pass asks for. Outside of one, there is none.
  static TokenSplit of(int64_t tokens, const Group& tensor_group);

  int64_t tokens = 0;
  Group sequence{};
  Group tensor{};  ///< of one rank, unless Megatron's sequence parallelism is on

  bool is_split() const { return sequence.size() > 1 || tensor.size() > 1; }
  /// Returns the number of tokens with the padding.
  int64_t padded() const;
  /// Takes an element for each token, and returns those of this rank of the sequence group, as one
  /// row. Without a split, it returns `by_token` itself.
  at::Tensor local(const at::Tensor& by_token, int64_t padding) const;
  /// Collective. Takes this rank's rows of the sequence group, and returns those of all tokens.
  at::Tensor join(const at::Tensor& rows) const;
};

/// Cuts rows into the config's number of tiles. That number is the same on all ranks, so that ZeRO
/// stage 3 sees the same uses of the parameters.
std::vector<at::Tensor> tiles_of(const at::Tensor& rows);

}  // namespace deepshard::models
