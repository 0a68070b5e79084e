#pragma once

#include <deepshard/zero/params/layout.h>
#include <deepshard/zero/params/param_list.h>

namespace deepshard::zero {

/// The parameters of an LSTM, a GRU or a plain RNN on a GPU, which `flatten_parameters` has put
/// into one storage. cuDNN copies them in every call, with a warning, unless they keep their
/// offsets and the first one's storage spans them all.
struct RecurrentBlock {
  std::vector<Member> members;  ///< indices of `params`, in the order of their ranges in the block
  int64_t size;
};

std::vector<RecurrentBlock> find_recurrent_blocks(const std::vector<NamedTensor>& params);

}  // namespace deepshard::zero
