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
#include <deepshard/zero/params/plan.h>
#include <deepshard/zero/params/replicas.h>
#include <fmt/ranges.h>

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

FlatParams::FlatParams(ParamList param_list, const ZeroConfig& config, int64_t bucket_limit,
                       Mesh mesh, OffloadAllocators& allocators, ShardedInit* sharded_init)
    : mesh_(std::move(mesh)),
      allocators_(allocators),
      sharded_(config.stage > 0 && mesh_.data_and_sequence().size() > 1),
      device_(param_list.device) {
  const at::NoGradGuard no_grad;
  const auto make_full = [&](const NamedTensor& entry, bool constant) {
    if (sharded_init != nullptr) sharded_init->restore(entry.tensor);
    if (constant) require_equal_constant(entry, mesh_);
  };
  plan(param_list.params, config, bucket_limit);
  share_memory();
  for (Bucket& bucket : buckets_) {
    // A replicated parameter must still be compared within the tensor group.
    if (sharded_init != nullptr && bucket.gathered &&
        (bucket.placement.is_tensor_parallel() || mesh_.tensor().size() == 1)) {
      if (const auto values =
              sharded_init->take_deferred(tensors_[bucket.layout.members[0].item])) {
        fill_shard(bucket, *values);
        continue;
      }
    }
    for (const Member& member : bucket.layout.members)
      make_full(param_list.params[member.item], bucket.frozen);
    if (bucket.frozen && !bucket.gathered) {
      replicate(param_list.params[bucket.layout.members.front().item], bucket.ranks.all);
    } else {
      fill(bucket);
    }
  }
  for (const auto* list : {&param_list.constants, &param_list.buffers}) {
    for (const NamedTensor& entry : *list) {
      make_full(entry, true);
      replicate(entry, entry.placement.zero_groups(mesh_).all);
      constants_and_buffers_.push_back(entry.tensor);
    }
  }

  free_former_storages();
  if (shares_memory()) mesh_.data_and_sequence().barrier("the initial weights");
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

void FlatParams::plan(const std::vector<NamedTensor>& entries, const ZeroConfig& config,
                      int64_t limit) {
  const bool gathers = gathers_params(config, mesh_.data_and_sequence()) &&
                       (sharded_ || allocators_.params.offloads(device_));
  BucketPlan planned = plan_buckets(entries, config, mesh_, {sharded_, gathers, limit});
  params_ = std::move(planned.params);
  buckets_ = std::move(planned.buckets);
  for (const NamedTensor& entry : entries) {
    if (entry.placement.tied_group != nullptr) tied_.push_back(tensors_.size());
    entry.tensor.mutable_grad().reset();
    tensors_.push_back(entry.tensor);
  }
  std::ranges::sort(tied_, {}, [&](size_t param) { return params_[param].name(); });
}

void FlatParams::share_memory() {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_)
    bytes += bucket.gathered ? bytes_in(bucket, bucket.layout.size) : 0;
  if (bytes == 0 || !device().is_cpu() || allocators_.params.offloads(device())) return;
  // Each rank of an expert group has other experts, so those get a part of the window for each.
  const int64_t parts = mesh_.expert().size();
  if (mesh_.shard().size() % parts != 0) return;
  int64_t of_experts = 0;
  for (const Bucket& bucket : buckets_) {
    if (bucket.gathered && bucket.placement.is_expert_parallel())
      of_experts += bytes_in(bucket, bucket.layout.size);
  }
  window_ = mesh_.shard().shared_bytes(bytes + (parts - 1) * of_experts);
  if (comm::max_numbers<1>(mesh_.replica(), {shares_memory() ? 0 : 1}, "sharing memory")[0] != 0)
    window_.reset();
  int64_t offset = 0;
  for (Bucket& bucket : buckets_) {
    if (!bucket.gathered || !shares_memory()) continue;
    const int64_t length = bytes_in(bucket, bucket.layout.size);
    const Group holders = bucket.placement.is_expert_parallel() ? mesh_.expert() : Group();
    bucket.full = window_.narrow(0, offset + holders.rank() * length, length)
                      .view(c10::typeMetaToScalarType(bucket.options.dtype()));
    offset += holders.size() * length;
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
    take_over(member.item, type);
  }
  const std::string label = "the initial weights";
  if (!bucket.placement.is_tensor_parallel()) mesh_.tensor().broadcast(original, 0, {label});
  if (bucket.gathered) {
    broadcast_if_different(original, bucket.ranks.all, label);
  } else {
    bucket.ranks.all.broadcast(original, 0, {label});
  }
  comm::fail_together(mesh_.stage(), [&] {  // a disk may be full
    keep_shard(bucket, original.slice(0, bucket.owned.begin, bucket.owned.end));
  });
  if (bucket.gathered) return;
  bucket.full = original.to(type);
  bucket.tracked = allocators_.tracker.track(MemoryKind::weights, MemoryTier::device,
                                             bytes_in(bucket, bucket.layout.size));
  bucket.shard =
      storage::OffloadedTensor(bucket.full.slice(0, bucket.owned.begin, bucket.owned.end));
  for (const Member& member : bucket.layout.members) bind_storage(member.item);
}

/// Fills a gathered bucket by making only this rank's part of its parameter.
void FlatParams::fill_shard(Bucket& bucket, const DeferredValues& values) {
  const at::ScalarType type = c10::typeMetaToScalarType(bucket.options.dtype());
  const size_t param = bucket.layout.members.front().item;
  const at::Tensor owned = make_shard(values, params_[param].range, tensors_[param].scalar_type(),
                                      bucket.layout, bucket.ranks, mesh_.stage());
  params_[param].place = torch_ext::unallocated_like(tensors_[param], type);
  take_over(param, type);
  comm::fail_together(mesh_.stage(), [&] {  // a disk may be full
    keep_shard(bucket, owned.to(device_));
  });
}

/// Leaves the parameter with a storage of its own, which has no memory.
void FlatParams::take_over(size_t param, at::ScalarType type) {
  move_to_own_storage(param, type);
  torch_ext::free_storage(params_[param].place.storage(), sharded_param_message(params_[param]));
}

/// Stores the master weights, and a gathered bucket's shard.
void FlatParams::keep_shard(Bucket& bucket, const at::Tensor& owned) {
  if (!bucket.frozen) keep_master(bucket, owned);
  if (!bucket.gathered) return;
  if (!shares_memory()) {
    bucket.shard = allocators_.params.copy_of(owned.to(bucket.options), MemoryKind::weights);
    return;
  }
  bucket.shard = storage::OffloadedTensor(
      bucket.full.slice(0, bucket.owned.begin, bucket.owned.end).copy_(owned),
      allocators_.tracker.track(MemoryKind::weights, MemoryTier::device,
                                bytes_in(bucket, bucket.owned.size())));
}

std::string FlatParams::describe(std::span<const size_t> buckets) const {
  const std::string& name = params_[buckets_[buckets[0]].layout.members.front().item].name();
  if (buckets.size() == 1) return name;
  return fmt::format("{} with buckets {}", name, fmt::join(buckets.subspan(1), " "));
}

void FlatParams::bind_storage(size_t param) const {
  const Param& record = params_[param];
  torch_ext::rebind_storage_permanently(
      record.place.storage(),
      buckets_[record.bucket].full.slice(0, record.range.begin, record.storage_end));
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
  if (sharded_) record.ranks.shard.all_gather(full, {label});
  return full;
}

}  // namespace deepshard::zero
