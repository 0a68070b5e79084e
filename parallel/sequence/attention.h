#pragma once

#include <deepshard/comm/group.h>

#include <functional>

namespace deepshard::parallel {

using AttentionFunction = std::function<at::Tensor(
    const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values)>;

/// Computes attention over samples whose tokens the ranks of `group` have split into equal,
/// adjacent parts, as DeepSpeed-Ulysses does. Every tensor is [rows, tokens, heads, size], and
/// several query heads may share a key head.
///
/// The arguments and the result have this rank's tokens and all heads. `attend` gets and returns
/// all tokens and some of the heads. The group may have at most as many ranks as there are query
/// heads, but need not divide them.
DEEPSHARD_API at::Tensor ulysses_attention(const at::Tensor& queries, const at::Tensor& keys,
                                           const at::Tensor& values, const Group& group,
                                           const AttentionFunction& attend);

}  // namespace deepshard::parallel
