#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/zero/params/bucket.h>
#include <deepshard/zero/params/param_list.h>
#include <deepshard/zero/params/sharded_init.h>

#include <map>
#include <vector>

namespace deepshard::zero {

struct OffloadAllocators {
  explicit OffloadAllocators(const ZeroConfig& config);

  device::MemoryTracker tracker;
  storage::OffloadAllocator params;
  storage::OffloadAllocator optimizer;
};

/// Moves a model's weights into buckets, in the configured types, and gives every rank rank 0's
/// weights and buffers.
class FlatParams {
 public:
  /// Collective. `sharded_init` may be null.
  FlatParams(ParamList param_list, const ZeroConfig& config, Mesh mesh,
             OffloadAllocators& allocators, ShardedInit* sharded_init);
  ~FlatParams();
  FlatParams(const FlatParams&) = delete;
  FlatParams& operator=(const FlatParams&) = delete;

  /// Whether any engine of this process has the tensor among its weights.
  static bool is_owned(const at::Tensor& tensor);

  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  const std::vector<Param>& params() const { return params_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const Mesh& mesh() const { return mesh_; }
  at::Device device() const { return device_; }
  /// The weights that other pipeline stages have too, in an order that all agree on.
  const std::vector<size_t>& tied() const { return tied_; }
  const Placement& placement_of(size_t param) const {
    return buckets_[params_[param].bucket].placement;
  }
  /// Null unless it is one of those.
  const Group* tied_group_of(size_t param) const { return placement_of(param).tied_group; }
  /// Whether it is, and an earlier stage counts it.
  bool is_tied_copy(size_t param) const {
    return tied_group_of(param) != nullptr && tied_group_of(param)->rank() > 0;
  }
  /// Whether each rank updates only its chunks.
  bool sharded() const { return sharded_; }
  /// Whether the gathered buckets lie in memory that all ranks of the data group map.
  bool shares_memory() const { return window_.defined(); }
  /// Throws Error if it is not one of the weights.
  size_t index_of(const at::Tensor& tensor) const;

  /// Collective if any dormant weight needs a gradient now, or is among `also`, which is by weight.
  /// Returns their buckets, awake.
  std::vector<size_t> unfreeze(const std::vector<bool>& also);

  /// Collective. A new tensor with the bucket's layout, from every rank's `owned` part.
  at::Tensor assemble(size_t bucket, const storage::OffloadedTensor& owned,
                      const std::string& label) const;

 private:
  void plan(const std::vector<NamedTensor>& entries, const ZeroConfig& config);
  void share_memory();
  void fill(Bucket& bucket);
  void keep_master(Bucket& bucket, const at::Tensor& owned);
  void move_to_own_storage(size_t param, at::ScalarType type);
  void free_former_storages();

  Mesh mesh_;
  OffloadAllocators& allocators_;
  bool sharded_;
  at::Device device_;
  std::vector<size_t> tied_;
  std::vector<at::Tensor> tensors_;
  std::vector<Param> params_;
  std::vector<Bucket> buckets_;
  at::Tensor window_;
  std::vector<at::Tensor> constants_and_buffers_;
  /// Memory that weights have just left and other tensors still use, with the error for that use.
  std::map<const void*, std::pair<c10::Storage, std::string>> former_storages_;
};

/// Whether stage 3 has anything to do: with one rank, only if the weights are offloaded.
bool gathers_params(const ZeroConfig& config, const Group& data);

/// The message for raw access to a gathered weight that is not whole.
std::string sharded_param_message(const Param& param);

}  // namespace deepshard::zero
