#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/torch_ext/versions.h>
#include <deepshard/zero/params/flat_params.h>
#include <deepshard/zero/params/replicas.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

namespace deepshard::zero {
namespace {

struct Owned {
  std::mutex mutex;
  std::unordered_multiset<torch_ext::TensorId> tensors;
};

Owned& owned_params() {
  static auto* const owned = new Owned;  // engines may outlive static objects
  return *owned;
}

int64_t bytes_in(const Bucket& bucket, int64_t elements) {
  return elements * static_cast<int64_t>(bucket.options.dtype().itemsize());
}

}  // namespace

OffloadAllocators::OffloadAllocators(const ZeroConfig& config)
    : params(config.stage == 3 ? config.offload_param : OffloadConfig{}, "offload_param", tracker),
      optimizer(config.offload_optimizer, "offload_optimizer", tracker) {}

bool gathers_params(const ZeroConfig& config, const Group& data) {
  return config.stage == 3 &&
         (data.size() > 1 || config.offload_param.device != OffloadDevice::none);
}

std::string sharded_param_message(const Param& param) {
  return fmt::format(
      "The parameter {} is sharded by ZeRO stage 3. Operators can read it inside Engine::forward; "
      "to save it, edit it or read it otherwise, use Engine::with_whole_weights.",
      param.name());
}

FlatParams::FlatParams(ParamList param_list, const ZeroConfig& config, Mesh mesh,
                       OffloadAllocators& allocators, ShardedInit* sharded_init)
    : mesh_(std::move(mesh)),
      allocators_(allocators),
      sharded_(config.stage > 0 && mesh_.data().size() > 1),
      device_(param_list.device) {
  const at::NoGradGuard no_grad;
  const auto make_full = [&](const NamedTensor& entry, bool constant) {
    if (sharded_init != nullptr) sharded_init->restore(entry.tensor);
    if (constant) require_equal_constant(entry, mesh_);
  };
  plan(param_list.params, config);
  share_memory();
  for (Bucket& bucket : buckets_) {
    for (const Member& member : bucket.layout.members)
      make_full(param_list.params[member.item], bucket.frozen);
    if (bucket.frozen && !bucket.gathered) {
      replicate(param_list.params[bucket.layout.members.front().item], mesh_.data());
    } else {
      fill(bucket);
    }
  }
  for (const auto* list : {&param_list.constants, &param_list.buffers}) {
    for (const NamedTensor& entry : *list) {
      make_full(entry, true);
      replicate(entry, mesh_.data());
      constants_and_buffers_.push_back(entry.tensor);
    }
  }

  free_former_storages();
  if (shares_memory()) mesh_.data().barrier("the initial weights");
  const std::scoped_lock lock(owned_params().mutex);
  for (const at::Tensor& tensor : tensors_)
    owned_params().tensors.insert(torch_ext::tensor_id(tensor));
}

FlatParams::~FlatParams() {
  const std::scoped_lock lock(owned_params().mutex);
  auto& all = owned_params().tensors;
  for (const at::Tensor& tensor : tensors_) all.erase(all.find(torch_ext::tensor_id(tensor)));
}

bool FlatParams::is_owned(const at::Tensor& tensor) {
  const std::scoped_lock lock(owned_params().mutex);
  return owned_params().tensors.contains(torch_ext::tensor_id(tensor));
}

size_t FlatParams::index_of(const at::Tensor& tensor) const {
  const auto found = std::ranges::find_if(
      tensors_, [&](const at::Tensor& candidate) { return candidate.is_same(tensor); });
  if (found == tensors_.end()) fail("the tensor is not a parameter that this engine can train");
  return found - tensors_.begin();
}

void FlatParams::plan(const std::vector<NamedTensor>& entries, const ZeroConfig& config) {
  const Group& data = mesh_.data();
  const bool gathering =
      gathers_params(config, data) && (sharded_ || allocators_.params.offloads(device_));
  const int64_t all_room = config.model_persistence_threshold.value_or(INT64_MAX);
  int64_t room_to_persist = all_room;
  std::vector<Item> items;
  std::vector<bool> gathered;
  for (const NamedTensor& entry : entries) {
    const at::Tensor& tensor = entry.tensor;
    // A tied parameter must have the same layout on all its stages.
    const bool tied = entry.placement.tied_group != nullptr;
    if (tied) tied_.push_back(items.size());
    gathered.push_back(gathering &&
                       tensor.numel() >
                           std::min(config.param_persistence_threshold,
                                    tied ? all_room : std::max<int64_t>(0, room_to_persist)));
    if (!gathered.back()) room_to_persist -= tensor.numel();
    const int kind =
        (static_cast<int>(tensor.scalar_type()) * 256 + static_cast<int>(entry.type)) * 2 +
        (entry.placement.is_sharded() ? 1 : 0);
    const bool alone = gathered.back() || tied || !tensor.requires_grad();
    items.push_back({tensor.numel(), alone ? -1 - static_cast<int>(items.size()) : kind});
    tensor.mutable_grad().reset();
    tensors_.push_back(tensor);
    params_.push_back({entry.names});
  }

  std::ranges::sort(tied_, {}, [&](size_t param) { return params_[param].name(); });

  int64_t limit = std::min(kLargestBucket, config.reduce_bucket_size);
  if (config.stage > 0) limit = std::min(limit, config.allgather_bucket_size);
  for (BucketLayout& layout : lay_out(items, data.size(), limit)) {
    for (const auto& [item, range] : layout.members) {
      params_[item].bucket = buckets_.size();
      params_[item].range = range;
    }
    const size_t first = layout.members.front().item;
    const Range owned = sharded_ ? layout.chunk(data.rank(), data.size()) : Range{0, layout.size};
    buckets_.push_back(
        {std::move(layout), owned, at::device(tensors_[first].device()).dtype(entries[first].type),
         entries[first].placement, gathered[first], !tensors_[first].requires_grad()});
  }
}

void FlatParams::share_memory() {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_)
    bytes += bucket.gathered ? bytes_in(bucket, bucket.layout.size) : 0;
  if (bytes == 0 || !device().is_cpu() || allocators_.params.offloads(device())) return;
  window_ = mesh_.data().shared_bytes(bytes);
  int64_t offset = 0;
  for (Bucket& bucket : buckets_) {
    if (!bucket.gathered || !shares_memory()) continue;
    const int64_t length = bytes_in(bucket, bucket.layout.size);
    bucket.full = window_.narrow(0, std::exchange(offset, offset + length), length)
                      .view(c10::typeMetaToScalarType(bucket.options.dtype()));
  }
}

void FlatParams::fill(Bucket& bucket) {
  const at::ScalarType type = c10::typeMetaToScalarType(bucket.options.dtype());
  const at::Tensor original =
      at::zeros({bucket.layout.size}, tensors_[bucket.layout.members.front().item].options());
  for (const Member& member : bucket.layout.members) {
    Param& param = params_[member.item];
    param.place = torch_ext::unallocated_like(tensors_[member.item], type);
    param.view_of(original).copy_(tensors_[member.item]);
    move_to_own_storage(member.item, type);
    torch_ext::free_storage(param.place.storage(), sharded_param_message(param));
  }
  if (!bucket.placement.is_sharded())
    mesh_.tensor().broadcast(original, 0, {"the initial weights"});
  mesh_.data().broadcast(original, 0, {"the initial weights"});

  const auto owned = [&](const at::Tensor& flat) {
    return flat.slice(0, bucket.owned.begin, bucket.owned.end);
  };
  const auto tracked = [&](int64_t elements) {
    return allocators_.tracker.track(MemoryKind::weights, MemoryTier::device,
                                     bytes_in(bucket, elements));
  };
  comm::fail_together(mesh_.stage(), [&] {  // a disk may be full
    if (!bucket.frozen) keep_master(bucket, owned(original));
    if (bucket.gathered && !shares_memory())
      bucket.shard = allocators_.params.copy_of(owned(original).to(type), MemoryKind::weights);
  });
  if (bucket.gathered) {
    if (shares_memory())
      bucket.shard = storage::OffloadedTensor(owned(bucket.full).copy_(owned(original)),
                                              tracked(bucket.owned.size()));
    return;
  }
  bucket.full = original.to(type);
  bucket.tracked = tracked(bucket.layout.size);
  bucket.shard = storage::OffloadedTensor(owned(bucket.full));
  for (const auto& [item, range] : bucket.layout.members) {
    torch_ext::rebind_storage_permanently(params_[item].place.storage(),
                                          bucket.full.slice(0, range.begin, range.end));
  }
}

/// If the parameter can keep its storage, the views that the application took earlier stay valid.
void FlatParams::move_to_own_storage(size_t param, at::ScalarType type) {
  const at::Tensor& tensor = tensors_[param];
  if (tensor.scalar_type() == type && torch_ext::fills_its_storage(tensor)) {
    params_[param].place = tensor.variable_data();
    return;
  }
  const bool is_part = !torch_ext::fills_its_storage(tensor);
  if (tensor.storage().use_count() > 1 && (is_part || torch_ext::has_tracked_alias(tensor))) {
    former_storages_.try_emplace(
        torch_ext::storage_id(tensor), tensor.storage(),
        is_part
            ? fmt::format("Parameter {} was a part of this tensor's memory, and the engine has "
                          "moved it, so this tensor no longer follows it. Register a clone() as "
                          "the parameter, and use the parameter itself in forward.",
                          params_[param].name())
            : fmt::format(
                  "This tensor is a view of parameter {} from before the engine cast that, so it "
                  "no longer follows it. Take views in forward, or after creating the engine.",
                  params_[param].name()));
  }
  tensor.set_data(params_[param].place);
}

/// Makes it an error to read a parameter's stale values. The model's other tensors in that memory
/// move to a copy of it.
void FlatParams::free_former_storages() {
  for (const auto& [address, former] : std::exchange(former_storages_, {})) {
    const auto& [storage, why] = former;
    at::Tensor copy;
    for (const auto* list : {&tensors_, &constants_and_buffers_}) {
      for (const at::Tensor& tensor : *list) {
        if (!torch_ext::has_plain_storage(tensor) || torch_ext::storage_id(tensor) != address)
          continue;
        const auto elements = static_cast<int64_t>(storage.nbytes() / tensor.itemsize());
        if (!copy.defined()) copy = tensor.variable_data().as_strided({elements}, {1}, 0).clone();
        tensor.set_data(copy.view(tensor.scalar_type())
                            .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset()));
      }
    }
    torch_ext::free_storage(storage, why);
  }
}

void FlatParams::keep_master(Bucket& bucket, const at::Tensor& owned) {
  const at::ScalarType type = c10::typeMetaToScalarType(bucket.options.dtype());
  if (precision::master_type(type) == type) return;
  bucket.master =
      allocators_.optimizer.copy_of(owned.to(precision::master_type(type)), MemoryKind::optimizer);
}

std::vector<size_t> FlatParams::unfreeze(const std::vector<bool>& also) {
  std::vector<size_t> unfrozen;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    Bucket& bucket = buckets_[i];
    const size_t first = bucket.layout.members.front().item;
    if (!bucket.frozen || !(tensors_[first].requires_grad() || (!also.empty() && also[first])))
      continue;
    mesh_.stage().barrier("unfreezing parameter " + params_[first].name());
    bucket.frozen = false;
    if (bucket.gathered) {
      keep_master(bucket, bucket.shard.read(device()));
    } else {
      fill(bucket);
      free_former_storages();
    }
    unfrozen.push_back(i);
  }
  return unfrozen;
}

storage::OffloadedTensor FlatParams::master_weights(size_t bucket) const {
  const Bucket& record = buckets_[bucket];
  if (!record.master.defined()) return record.shard;
  const at::Tensor master = record.master.read(device());
  const at::Tensor narrow = record.shard.read(device());
  return storage::OffloadedTensor(
      master.where(master.to(narrow.dtype()).eq(narrow), narrow.to(master.dtype())));
}

at::Tensor FlatParams::assemble(size_t bucket, const storage::OffloadedTensor& owned,
                                const std::string& label) const {
  const at::Tensor mine = owned.read(device());
  const Bucket& record = buckets_[bucket];
  at::Tensor full = at::empty({record.layout.size}, mine.options());
  full.slice(0, record.owned.begin, record.owned.end).copy_(mine);
  if (sharded_) mesh_.data().all_gather(full, {label});
  return full;
}

}  // namespace deepshard::zero
