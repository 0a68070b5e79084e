#pragma once

#include <deepshard/activation/packing.h>
#include <deepshard/activation/shelf.h>
#include <deepshard/comm/group.h>
#include <deepshard/device/ledger.h>

namespace deepshard::activation {

/// One tensor that regions need for their replays. It must not outlive its shelf.
class KeptInput {
 public:
  /// Keeps the tensor itself.
  KeptInput(at::Tensor tensor, device::Ledger::Claim claim);

  struct Destination {
    Shelf& shelf;
    device::Ledger ledger;
    Group sharers;   ///< the ranks that keep a slice each
    int64_t serial;  ///< the same on all of them
  };
  /// Starts to copy this rank's slice of `bytes`, which `packing` has made.
  KeptInput(Packing packing, const at::Tensor& bytes, Destination destination);

  /// What a rank keeps of so many bytes, at most.
  static int64_t slice_size(int64_t bytes, int ranks) { return (bytes + ranks - 1) / ranks; }

  /// Nonzero if it is partitioned.
  int64_t partition_serial() const;

  /// Waits for the copy, and lets go of the original.
  void finish_writing();
  /// Starts to bring the tensor back. Collective, if it is partitioned.
  void prefetch();
  /// After `prefetch`.
  at::Tensor get();
  /// Lets go of what `prefetch` brought back.
  void unload();

 private:
  struct Copy {
    Packing packing;
    Destination where;
    at::Device device;
    int64_t size;
    std::shared_ptr<const Shelf::Block> block;
  };

  static at::Tensor own_slice(const Copy& copy, const at::Tensor& bytes);

  at::Tensor original_;
  device::Ledger::Claim claim_;
  std::optional<Copy> copy_;

  at::Tensor source_;  // while it is being written
  std::shared_ptr<Transfer> writing_;
  at::Tensor loaded_;
  std::shared_ptr<Transfer> reading_;
  std::optional<Work> gathering_;
};

}  // namespace deepshard::activation
