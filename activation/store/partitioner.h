#pragma once

#include <deepshard/activation/store/checkpointed_input.h>

#include <map>

namespace deepshard::activation {

struct Input {
  at::Tensor tensor;      ///< may be undefined
  bool is_param = false;  ///< a parameter, or another tensor that stays alive anyway
  bool fixed = false;     ///< a copy of its elements would not do
};

/// Describes a checkpointed input while the store decides how to hold it.
struct Candidate {
  Input input;
  std::shared_ptr<CheckpointedInput> kept{};  ///< if an earlier region has stored it
  std::optional<TensorPacker> packing{};      ///< if it can be copied
  at::Tensor bytes{};
  bool partitioned = false;
};

/// Implements `partition_activations`: finds the checkpointed inputs that the ranks of a
/// tensor-parallel group can divide among them.
class Partitioner {
 public:
  Partitioner(Group sharers, at::Device where) : sharers_(std::move(sharers)), device_(where) {}

  /// Collective. Marks those of a region's inputs that have the same bytes on all ranks.
  void choose_partitions(std::span<Candidate> candidates);
  /// Replaces `choose_partitions` for a region that keeps its activations.
  void skip_region() { ++regions_in_pass_; }
  void end_forward() { regions_in_pass_ = 0; }

 private:
  /// Holds the results of the comparisons so far, for one input of the forward pass.
  struct Record {
    int matches = 0;
    bool has_differed = false;
  };

  int64_t comparison_key(const Candidate& candidate, const Record& record) const;

  Group sharers_;
  at::Device device_;
  std::map<uint64_t, Record> records_;
  int64_t regions_in_pass_ = 0;
};

}  // namespace deepshard::activation
