#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/data/token_file.h>

namespace deepshard::data {

/// A target with this value is left out of the loss.
inline constexpr int64_t kIgnored = -100;

struct Batch {
  at::Tensor inputs;
  at::Tensor targets;
  at::Tensor lengths{};  ///< for examples, as LanguageModel::loss_of_examples takes them
};

/// The samples of a language model.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t samples() const = 0;
  /// Returns the number of a sample's inputs.
  virtual int64_t length_of(int64_t sample) const = 0;
  /// Reads these samples as one batch. Throws Error for a token that is not in the vocabulary.
  virtual Batch read(std::span<const int64_t> samples) const = 0;
};

/// Divides a file of tokens into samples. With T = `length`, sample k is tokens kT to kT + T.
class TokenStream final : public Dataset {
 public:
  /// Throws Error, naming `name`, if one of the first million tokens is not in the vocabulary.
  TokenStream(std::string name, TokenFile tokens, int64_t length, int64_t vocabulary);

  int64_t samples() const override { return (tokens_.size() - 1) / length_; }
  int64_t length_of(int64_t /*sample*/) const override { return length_; }
  Batch read(std::span<const int64_t> samples) const override;

 private:
  void read_checked(int64_t first, std::span<int64_t> tokens) const;

  std::string name_;
  TokenFile tokens_;
  int64_t length_;
  int64_t vocabulary_;
};

}  // namespace deepshard::data
