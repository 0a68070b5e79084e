#pragma once

#include <deepshard/models/token_split.h>
#include <deepshard/parallel/tensor/vocabulary.h>

// In both functions, `states` is [tokens, width], for the tokens of this rank of the sequence
// group.
namespace deepshard::models {

/// Collective. Returns the mean cross-entropy over all tokens.
at::Tensor loss_of_states(parallel::VocabularyImpl& head, const at::Tensor& states,
                          const at::Tensor& targets, const TokenSplit& split);

/// Collective. Returns all tokens' logits, for the whole vocabulary.
at::Tensor logits_of_states(parallel::VocabularyImpl& head, const at::Tensor& states,
                            const TokenSplit& split = {});

}  // namespace deepshard::models
