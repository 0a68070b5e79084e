#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/storage/mapped_file.h>

#include <span>
#include <string>

namespace deepshard::launcher {

struct Batch {
  at::Tensor inputs;
  at::Tensor targets;
};

/// A file's bytes as tokens. With T = `length`, sample k is tokens kT to kT + T.
class Dataset {
 public:
  /// Throws Error if the file is unreadable, is not plain data, or has a byte that is no token.
  Dataset(const std::string& file, int64_t length, double eval_fraction, int64_t vocabulary);

  int64_t length() const { return length_; }
  /// The held-out samples follow these.
  int64_t training_samples() const { return samples_ - held_out_; }
  int64_t held_out_samples() const { return held_out_; }

  /// Throws Error if there are fewer training samples than this.
  void require_samples(int64_t global_batch) const;

  /// Tells files apart by their size and by blocks from all over them, without reading all.
  std::string fingerprint() const;

  Batch read(std::span<const int64_t> samples) const;

 private:
  std::string name_;
  storage::MappedFile file_;
  int64_t length_;
  int64_t samples_ = 0;
  int64_t held_out_ = 0;
};

}  // namespace deepshard::launcher
