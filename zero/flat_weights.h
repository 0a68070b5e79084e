#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/device/versions.h>
#include <deepshard/zero/inventory.h>
#include <deepshard/zero/layout.h>

#include <vector>

namespace deepshard::zero {

/// The ownership record of one trained weight, however many names it has.
struct Weight {
  std::vector<std::string> names;
  size_t bucket = 0;
  Range range{};
  at::Tensor place{};  ///< the view of the bucket that the weight should be

  /// The same view of another tensor with the bucket's layout.
  at::Tensor view_of(const at::Tensor& flat) const;
};

struct Bucket {
  BucketLayout layout;
  Range owned;  ///< what this rank updates
  at::Tensor weights;
  at::Tensor master;  ///< `owned` in fp32, if the weights are narrower
  bool split;         ///< its weights are tensor-parallel shards, rather than replicas
};

/// Moves a model's trained weights into buckets, in the configured types, and gives every rank
/// rank 0's weights and buffers.
class FlatWeights {
 public:
  FlatWeights(Inventory inventory, const ZeroConfig& config, const Mesh& mesh);

  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  const std::vector<Weight>& weights() const { return weights_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  /// Whether each rank updates only its chunks.
  bool sharded() const { return sharded_; }

  /// Takes back weights that have been given other memory. Throws Error if one has changed its
  /// shape or type, or if the model has a trainable weight that it did not have at the start.
  void reconcile(const torch::nn::Module& model);

  /// Whether the program has changed a weight on this rank since `forget_edits`.
  bool any_edited() const;
  /// Collective. Throws Error if that has left the ranks with different values.
  void require_same_edits(const Mesh& mesh) const;
  void forget_edits();

  /// The weights whose former memory is still used by other tensors.
  const std::vector<std::string>& left_behind() const { return left_behind_; }

 private:
  Bucket fill(BucketLayout layout, const NamedTensor& first, const Mesh& mesh);
  void require_known(const torch::nn::Module& module, const std::string& prefix) const;

  bool sharded_;
  std::vector<at::Tensor> tensors_;
  std::vector<Weight> weights_;
  std::vector<Bucket> buckets_;
  std::vector<const void*> identities_;  // sorted
  std::vector<device::VersionStamp> stamps_;
  std::vector<bool> replaced_;
  std::vector<std::string> left_behind_;
};

}  // namespace deepshard::zero
