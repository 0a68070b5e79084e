#pragma once

#include <deepshard/activation/store/checkpointed_input.h>

#include <map>

namespace deepshard::activation {

struct Input {
  at::Tensor tensor;    ///< may be undefined
  bool weight = false;  ///< someone else keeps it anyway
  bool fixed = false;   ///< a copy of its elements would not do
};

/// An input on its way into the store.
struct Candidate {
  Input input;
  std::shared_ptr<CheckpointedInput> kept{};  ///< by an earlier region
  std::optional<TensorPacker> packing{};      ///< if it can be copied
  at::Tensor bytes{};
  bool partitioned = false;
};

/// `partition_activations`: finds the inputs that the ranks of a tensor group can divide.
class Partitioner {
 public:
  Partitioner(Group sharers, at::Device where) : sharers_(std::move(sharers)), device_(where) {}

  /// Collective. Marks those of a region's inputs that have the same bytes on all ranks.
  void choose_partitions(std::span<Candidate> candidates);
  /// In the place of that, for a region that keeps its activations.
  void pass_over() { ++regions_in_pass_; }
  void end_forward() { regions_in_pass_ = 0; }

 private:
  /// What the comparisons of one of a pass's inputs have shown so far.
  struct Record {
    int alike = 0;
    bool unlike = false;
  };

  int64_t vouch_for(const Candidate& candidate, const Record& record) const;

  Group sharers_;
  at::Device device_;
  std::map<uint64_t, Record> records_;
  int64_t regions_in_pass_ = 0;
};

}  // namespace deepshard::activation
