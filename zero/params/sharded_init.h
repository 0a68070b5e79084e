#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/storage/offload/allocator.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/params/deferred_values.h>

#include <list>
#include <unordered_map>

namespace deepshard::zero {

/// Lets unchanged code build a model that no rank could hold, like DeepSpeed's zero.Init. Once the
/// large tensors that operators have created exceed a budget, this dispatch mode cuts the least
/// recently used into shards of rank 0's values. A tensor is gathered again when an operator uses
/// it. A tensor with DeferredValues costs nothing until then. All ranks must run the same code.
class ShardedInit final : public torch_ext::DispatchMode {
 public:
  ShardedInit(const ZeroConfig& config, Group group);

  void dispatch(torch_ext::OperatorCall& call) override;

  /// Gives a contiguous CPU tensor, which must fill its storage, these values. Under a ShardedInit
  /// this is collective, and they are made only when they are needed.
  static void set_values(const at::Tensor& tensor, const DeferredValues& values);
  /// Returns the tensor's values if they have not been made yet.
  static std::optional<DeferredValues> deferred_values(const at::Tensor& tensor);
  /// Does `deferred_values`, and leaves making them to the caller.
  std::optional<DeferredValues> take_deferred(const at::Tensor& tensor);

  /// Collective. Gathers one of the model's tensors permanently.
  void restore(const at::Tensor& tensor);
  /// Collective. Gathers some tensors, until the next operator under this mode, or `shard`.
  void gather(const std::vector<at::Tensor>& tensors);
  /// Collective. Shards the least recently used tensors until the rest fit the budget.
  void shard() { shard_until_within_budget(0); }

  /// Collective. Gathers all remaining tensors permanently, except for `kept`. Throws Error if rank
  /// 0's values have replaced different ones in any of them.
  void finish(const Group& world, const std::vector<at::Tensor>& kept = {});

 private:
  struct Entry {
    torch_ext::WeakStorage storage;
    int64_t bytes;
    int64_t serial;
    storage::OffloadedTensor shard{};
    bool full = true;
    bool overwritten = false;  ///< by rank 0's values
  };
  using Entries = std::list<Entry>;  // the least recently used first

  static ShardedInit* active();
  bool defer(const at::Tensor& tensor, const DeferredValues& values);
  Entries::iterator track(const at::Tensor& tensor);
  Entries::iterator find(const at::Tensor& tensor);
  void shard_until_within_budget(size_t in_use);
  void cut(Entry& entry);
  void join(Entry& entry);

  Group group_;
  storage::OffloadAllocator allocator_;
  int64_t budget_;
  DeferredTensors deferred_;
  Entries entries_;
  std::unordered_map<torch_ext::StorageId, Entries::iterator> index_;
  int64_t serial_ = 0;
  size_t calls_ = 0;
};

}  // namespace deepshard::zero
