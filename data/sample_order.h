#pragma once

#include <cstdint>
#include <optional>

namespace deepshard::data {

/// An endless sequence of epochs, each of which visits every sample once. It keeps no table, so any
/// rank can look up any position.
class SampleOrder {
 public:
  /// Without a seed, every epoch runs from 0 upwards.
  SampleOrder(int64_t samples, std::optional<uint64_t> seed) : samples_(samples), seed_(seed) {}

  int64_t operator[](int64_t position) const;

 private:
  int64_t samples_;
  std::optional<uint64_t> seed_;
};

}  // namespace deepshard::data
