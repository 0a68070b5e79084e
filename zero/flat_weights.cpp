#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/flat_weights.h>
#include <deepshard/zero/replicas.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

// Configs ask for 5e8. Beyond this, larger buckets are no faster, and stage 2 must hold them.
constexpr int64_t kLargestBucket = int64_t{4} << 20;

void replicate(const NamedTensor& entry, const Group& group) {
  const at::Tensor& tensor = entry.tensor;
  if (group.size() > 1) {
    const bool sparse = tensor.layout() != at::kStrided;
    const at::Tensor own = sparse ? tensor.to_dense() : tensor.contiguous();
    const at::Tensor first = own.clone();
    group.broadcast(first, 0, {"the first value of " + entry.name()});
    // Constants are often expanded or sparse, and those cannot be written to.
    if (!first.equal(own)) {
      if (sparse)
        fail("{} is sparse, and differs from rank 0's; build it alike on all ranks", entry.name());
      if (tensor.is_non_overlapping_and_dense()) {
        tensor.copy_(first);
      } else {
        tensor.set_data(first);
      }
    }
  }
  if (entry.type != tensor.scalar_type()) tensor.set_data(tensor.to(entry.type));
}

}  // namespace

at::Tensor Weight::view_of(const at::Tensor& flat) const {
  return flat.as_strided(place.sizes(), place.strides(), range.begin);
}

FlatWeights::FlatWeights(Inventory inventory, const ZeroConfig& config, const Mesh& mesh)
    : sharded_(config.stage > 0 && mesh.data().size() > 1) {
  const Group& group = mesh.data();
  const at::NoGradGuard no_grad;
  std::vector<Item> items;
  for (NamedTensor& entry : inventory.trained) {
    const at::Tensor& tensor = entry.tensor;
    items.push_back(
        {tensor.numel(),
         (static_cast<int>(tensor.scalar_type()) * 256 + static_cast<int>(entry.type)) * 2 +
             (entry.split ? 1 : 0)});
    tensor.mutable_grad().reset();
    tensors_.push_back(tensor);
    identities_.push_back(tensor.unsafeGetTensorImpl());
    weights_.push_back({std::move(entry.names)});
  }
  std::ranges::sort(identities_);

  int64_t limit = std::min(kLargestBucket, config.reduce_bucket_size);
  if (config.stage > 0) limit = std::min(limit, config.allgather_bucket_size);
  for (BucketLayout& layout : lay_out(items, group.size(), limit)) {
    const NamedTensor& first = inventory.trained[layout.members.front().item];
    buckets_.push_back(fill(std::move(layout), first, mesh));
  }
  for (const NamedTensor& entry : inventory.frozen) replicate(entry, group);
  for (const NamedTensor& entry : inventory.buffers) replicate(entry, group);
  require_equal_constants(inventory, mesh);
  forget_edits();
}

Bucket FlatWeights::fill(BucketLayout layout, const NamedTensor& first, const Mesh& mesh) {
  const Group& group = mesh.data();
  const at::ScalarType type = first.type;
  const at::Tensor original =
      at::zeros({layout.size}, tensors_[layout.members.front().item].options());
  for (const auto& [item, range] : layout.members) {
    // A dense order, such as channels-last, is kept: it decides which kernels run.
    const at::Tensor& tensor = tensors_[item];
    const at::Tensor order = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
    weights_[item].bucket = buckets_.size();
    weights_[item].range = range;
    weights_[item].place =
        original.as_strided(order.sizes(), order.strides(), range.begin).copy_(tensor);
  }
  if (!first.split) mesh.tensor().broadcast(original, 0, {"the first weights"});
  group.broadcast(original, 0, {"the first weights"});

  const Range owned = sharded_ ? layout.chunk(group.rank(), group.size()) : Range{0, layout.size};
  Bucket bucket{std::move(layout), owned, original.to(type), {}, first.split};
  if (precision::master_type(type) != type) {
    bucket.master =
        original.slice(0, owned.begin, owned.end).to(precision::master_type(type), false, true);
  }
  for (const Member& member : bucket.layout.members) {
    Weight& weight = weights_[member.item];
    weight.place = weight.view_of(bucket.weights);
    const at::Tensor& tensor = tensors_[member.item];
    if (tensor.storage().use_count() > 1 && device::has_tracked_alias(tensor))
      left_behind_.push_back(weight.names.front());
    tensors_[member.item].set_data(weight.place);
  }
  return bucket;
}

void FlatWeights::reconcile(const torch::nn::Module& model) {
  require_known(model, "");
  const at::NoGradGuard no_grad;
  // All are copied out before any is written back, in case two have traded places.
  std::vector<std::pair<size_t, at::Tensor>> moved;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const at::Tensor& tensor = tensors_[i];
    const at::Tensor& place = weights_[i].place;
    if (tensor.sizes() != place.sizes() || tensor.dtype() != place.dtype() ||
        tensor.device() != place.device()) {
      fail("weight {} has changed its shape, type or device; do that before creating the engine",
           weights_[i].names.front());
    }
    if (tensor.const_data_ptr() != place.const_data_ptr() || tensor.strides() != place.strides()) {
      moved.emplace_back(i, tensor.clone());
    }
  }
  for (const auto& [i, value] : moved) {
    tensors_[i].set_data(weights_[i].place.copy_(value));
    replaced_[i] = true;
  }
}

bool FlatWeights::any_edited() const {
  return std::ranges::any_of(stamps_, &device::VersionStamp::edited) ||
         std::ranges::count(replaced_, true) > 0;
}

void FlatWeights::require_same_edits(const Mesh& mesh) const {
  std::vector<int64_t> edited(tensors_.size());
  for (size_t i = 0; i < edited.size(); ++i)
    edited[i] = stamps_[i].edited() || replaced_[i] ? 1 : 0;
  mesh.world().all_reduce(at::from_blob(edited.data(), {std::ssize(edited)}, at::kLong),
                          {"step: edited weights"});
  std::vector<Replica> replicas;
  for (size_t i = 0; i < edited.size(); ++i) {
    if (edited[i] > 0) replicas.push_back({weights_[i].names.front(), tensors_[i]});
  }
  require_equal(replicas, mesh.data(), mesh.world(),
                "was edited differently on different ranks; make the same edit on all, and use no "
                "layer that edits its weight in forward, as Embedding's max_norm does");
}

void FlatWeights::forget_edits() {
  stamps_ = std::vector<device::VersionStamp>(tensors_.begin(), tensors_.end());
  replaced_.assign(tensors_.size(), false);
}

void FlatWeights::require_known(const torch::nn::Module& module, const std::string& prefix) const {
  for (const auto& item : module.named_parameters(false)) {
    const at::Tensor& weight = item.value();
    if (weight.defined() && weight.requires_grad() &&
        !std::ranges::binary_search(identities_,
                                    static_cast<const void*>(weight.unsafeGetTensorImpl()))) {
      fail(
          "weight {}{} was frozen or absent when the engine was created, so it has no optimizer "
          "state; create the engine with it trainable, and freeze it afterwards",
          prefix, item.key());
    }
  }
  for (const auto& child : module.named_children()) {
    require_known(*child.value(), prefix + child.key() + ".");
  }
}

}  // namespace deepshard::zero
