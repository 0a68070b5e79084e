#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/data/token_file.h>

namespace deepshard::data {

struct Batch {
  at::Tensor inputs;
  at::Tensor targets;
};

/// Divides a file of tokens into samples. With T = `length`, sample k is tokens kT to kT + T.
class Dataset {
 public:
  /// Throws Error, naming `name`, if one of the first million tokens is not in the vocabulary.
  Dataset(std::string name, TokenFile tokens, int64_t length, int64_t vocabulary);

  int64_t samples() const { return (tokens_.size() - 1) / length_; }
  /// Reads these samples as one batch. Throws Error for a token that is not in the vocabulary.
  Batch read(std::span<const int64_t> samples) const;

 private:
  void read_checked(int64_t first, std::span<int64_t> tokens) const;

  std::string name_;
  TokenFile tokens_;
  int64_t length_;
  int64_t vocabulary_;
};

}  // namespace deepshard::data
