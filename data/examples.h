#pragma once

#include <deepshard/common/range.h>
#include <deepshard/data/dataset.h>
#include <deepshard/data/prepared_data.h>

namespace deepshard::data {

/// Provides prepared examples as samples. Each example is a sample, except that a long plain text
/// is cut into several.
class Examples final : public Dataset {
 public:
  struct Options {
    int64_t length;     ///< the most tokens in a sample
    int64_t positions;  ///< the model's limit on that
    int64_t vocabulary;
    bool packs = true;  ///< a batch is one row; otherwise it has a padded row for each sample
    bool drops_long = false;
  };

  /// Throws Error, naming `name`, if examples are too long and may not be dropped.
  Examples(std::string name, const PreparedData& data, const Options& options);

  int64_t samples() const override { return std::ssize(samples_); }
  int64_t length_of(int64_t sample) const override { return samples_[sample].size(); }
  Batch read(std::span<const int64_t> samples) const override;

  /// Returns how many examples were too long.
  int64_t dropped() const { return dropped_; }

 private:
  [[noreturn]] void refuse_long(const PreparedData& data) const;
  void read_one(Range sample, int64_t* inputs, int64_t* targets) const;

  std::string name_;
  TokenFile tokens_;
  TokenFile labels_;
  Options options_;
  std::vector<Range> samples_;  // their inputs; the targets are the labels one place later
  int64_t dropped_ = 0;
};

}  // namespace deepshard::data
