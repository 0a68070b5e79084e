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

/// Moves a model's parameters into buckets, in the configured types, and gives every rank the
/// parameters and buffers of rank 0.
class FlatParams {
 public:
  /// Collective. `sharded_init` may be null.
  FlatParams(ParamList param_list, const ZeroConfig& config, int64_t bucket_limit, Mesh mesh,
             OffloadAllocators& allocators, ShardedInit* sharded_init);
  ~FlatParams();
  FlatParams(const FlatParams&) = delete;
  FlatParams& operator=(const FlatParams&) = delete;

  /// Whether any engine of this process has the tensor among its parameters.
  static bool is_owned(const at::Tensor& tensor);

  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  const std::vector<Param>& params() const { return params_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const Mesh& mesh() const { return mesh_; }
  at::Device device() const { return device_; }
  /// Returns the parameters that other pipeline stages have too, in an order that all agree on.
  const std::vector<size_t>& tied() const { return tied_; }
  const Placement& placement_of(size_t param) const {
    return buckets_[params_[param].bucket].placement;
  }
  /// Returns the ranks that share a tied parameter, or null if it is not tied across stages.
  const Group* tied_group_of(size_t param) const { return placement_of(param).tied_group; }
  /// Whether the parameter is tied, and an earlier stage counts it.
  bool is_tied_copy(size_t param) const {
    return tied_group_of(param) != nullptr && tied_group_of(param)->rank() > 0;
  }
  /// Whether each rank updates only its chunks.
  bool sharded() const { return sharded_; }
  /// Whether the gathered buckets lie in memory that all ranks of the shard group map.
  bool shares_memory() const { return window_.defined(); }
  /// Returns the tensor's index in `tensors`. Throws Error if it is not one of the parameters.
  size_t index_of(const at::Tensor& tensor) const;

  /// Names the buckets of one collective, by the first one's first parameter.
  std::string describe(std::span<const size_t> buckets) const;

  /// Points the storage of a parameter that is not gathered at its place in its bucket.
  void bind_storage(size_t param) const;

  /// Unfreezes each frozen parameter that requires a gradient now, or that is marked in `also`,
  /// which is indexed by parameter. Returns their buckets. It is collective if there are any.
  std::vector<size_t> unfreeze(const std::vector<bool>& also);

  /// Returns the bucket's `owned` range in its most precise type. Where the application has edited
  /// a 16-bit parameter, the edited value replaces its master weight.
  storage::OffloadedTensor master_weights(size_t bucket) const;

  /// Collective. Returns a new tensor with the bucket's layout, gathered from each rank's `owned`
  /// part.
  at::Tensor assemble(size_t bucket, const storage::OffloadedTensor& owned,
                      const std::string& label) const;

 private:
  void plan(const std::vector<NamedTensor>& entries, const ZeroConfig& config, int64_t limit);
  void share_memory();
  void fill(Bucket& bucket);
  void fill_shard(Bucket& bucket, const DeferredValues& values);
  void take_over(size_t param, at::ScalarType type);
  void keep_shard(Bucket& bucket, const at::Tensor& owned);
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
  /// Parameters have just left these storages, which other tensors still use. Each comes with the
  /// error for that use.
  std::map<const void*, std::pair<c10::Storage, std::string>> former_storages_;
};

/// Whether stage 3 gathers parameters. With one rank, it does so only if they are offloaded.
bool gathers_params(const ZeroConfig& config, const Group& data);

/// Returns the error for raw access to a stage 3 parameter while it is not gathered.
std::string sharded_param_message(const Param& param);

}  // namespace deepshard::zero
