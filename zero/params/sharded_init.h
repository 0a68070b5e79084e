#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/storage/offload/allocator.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>

#include <list>
#include <unordered_map>

namespace deepshard::zero {

/// Lets unchanged code build a model that no rank could hold. It watches the operators, and once
/// the large tensors that they have made exceed a budget, cuts the stalest into shards of rank 0's
/// values. An operator that uses one gets it back. All ranks must run the same code.
class ShardedInit final : public torch_ext::DispatchMode {
 public:
  ShardedInit(const ZeroConfig& config, Group group);

  void dispatch(torch_ext::OperatorCall& call) override;

  /// Collective. Makes one of the model's tensors whole for good.
  void restore(const at::Tensor& tensor);
  /// Collective. Does so for all others. Throws Error if one has lost this rank's own values.
  void finish(const Group& world);

 private:
  struct Entry {
    torch_ext::WeakStorage storage;
    int64_t bytes;
    int64_t serial;
    storage::OffloadedTensor shard{};
    bool full = true;
    bool overwritten = false;  ///< by rank 0's values
  };
  using Entries = std::list<Entry>;  // the stalest first

  Entries::iterator find(const at::Tensor& tensor);
  void shard_until_within_budget(size_t in_use);
  void cut(Entry& entry);
  void join(Entry& entry);

  Group group_;
  storage::OffloadAllocator allocator_;
  int64_t budget_;
  Entries entries_;
  std::unordered_map<torch_ext::StorageId, Entries::iterator> index_;
  int64_t serial_ = 0;
  size_t calls_ = 0;
};

}  // namespace deepshard::zero
