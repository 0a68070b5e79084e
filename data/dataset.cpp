#include <ATen/ops/empty.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/dataset.h>

namespace deepshard::data {

TokenStream::TokenStream(std::string name, TokenFile tokens, int64_t length, int64_t vocabulary)
    : name_(std::move(name)), tokens_(std::move(tokens)), length_(length), vocabulary_(vocabulary) {
  constexpr int64_t kPiece = 4096;
  std::vector<int64_t> piece;
  for (int64_t at = 0; at < std::min<int64_t>(tokens_.size(), 1 << 20); at += kPiece) {
    piece.resize(std::min(kPiece, tokens_.size() - at));
    read_checked(at, piece);
  }
}

Batch TokenStream::read(std::span<const int64_t> samples) const {
  const at::Tensor tokens = at::empty({std::ssize(samples), length_ + 1}, at::kLong);
  auto* out = tokens.mutable_data_ptr<int64_t>();
  for (const int64_t sample : samples) {
    read_checked(sample * length_, {out, out + length_ + 1});
    out += length_ + 1;
  }
  return {tokens.slice(1, 0, length_).contiguous(), tokens.slice(1, 1).contiguous()};
}

void TokenStream::read_checked(int64_t first, std::span<int64_t> tokens) const {
  tokens_.read(first, tokens);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    if (tokens[i] >= 0 && tokens[i] < vocabulary_) continue;
    fail(
        "the data file {} has token {} at position {}, but the model has only {} tokens; use the "
        "model that the data was made for, or a larger vocab_size",
        name_, tokens[i], first + i, vocabulary_);
  }
}

}  // namespace deepshard::data
