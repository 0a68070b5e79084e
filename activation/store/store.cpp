#include <deepshard/activation/store/store.h>
#include <deepshard/common/fail.h>
#include <deepshard/storage/offload/spill_file.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/identity.h>
#include <fmt/format.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

std::unique_ptr<storage::OffloadPool> make_pool(const ActivationConfig& config, at::Device where,
                                                CheckpointLog& log) {
  constexpr const char* kPathKey = "deepshard.activation_offload_path";
  if (!config.offload_path.empty() && where.is_cpu()) {
    std::error_code reported_below;
    std::filesystem::create_directories(config.offload_path, reported_below);
    const auto file = std::make_shared<storage::SpillFile>(config.offload_path, kPathKey);
    if (file->is_in_memory())
      log.add(fmt::format(
          "warning: {}: {} is held in memory, so spilling frees none; name a folder on a disk",
          kPathKey, config.offload_path));
    return std::make_unique<storage::OffloadPool>(file);
  }
  if (!config.offload_path.empty())
    log.add(
        fmt::format("warning: {} has no effect on an accelerator; use "
                    "activation_checkpointing.cpu_checkpointing",
                    kPathKey));
  if (config.offload && !where.is_cpu()) return std::make_unique<storage::OffloadPool>();
  return std::make_unique<storage::OffloadPool>(where, config.contiguous);
}

}  // namespace

/// Holds one region's checkpointed inputs.
struct ActivationStore::Batch {
  std::shared_ptr<ActivationStore> store;  // first, so that the pool outlives the inputs
  Inputs inputs;
  std::weak_ptr<Batch> previous;
  std::shared_ptr<bool> counted;
};

Fetch keep_in_place(std::vector<Input> inputs) {
  return [inputs = std::move(inputs)] {
    std::vector<at::Tensor> tensors;
    tensors.reserve(inputs.size());
    for (const Input& input : inputs) tensors.push_back(input.tensor);
    return tensors;
  };
}

ActivationStore::ActivationStore(ActivationConfig config, at::Device where, Group sharers)
    : config_(std::move(config)),
      device_(where),
      sharers_(std::move(sharers)),
      pool_(make_pool(config_, where, log_)),
      device_pool_(where, false),
      partitioner_(sharers_, where) {}

Fetch ActivationStore::keep(std::span<const Input> inputs, bool may_offload) {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  storage::OffloadPool& pool = may_offload || !offloads() ? *pool_ : device_pool_;
  std::vector<Candidate> candidates;
  for (const Input& input : inputs) candidates.push_back(examine(input, pool));
  if (sharers_.size() > 1) partitioner_.choose_partitions(candidates);

  const auto batch = std::make_shared<Batch>(Batch{shared_from_this(), {}, newest_, live_batches_});
  newest_ = batch;
  if (config_.contiguous) plan_arena(candidates);
  const int64_t reserved = pool_->reserved();
  for (const Candidate& candidate : candidates) {
    batch->inputs.push_back(candidate.kept ? candidate.kept : admit(candidate, pool));
  }
  if (settled_ && pool_->reserved() > reserved)
    warn_of_growth("the checkpointed inputs are larger than in earlier steps");
  return [batch] { return batch->store->fetch(*batch); };
}

void ActivationStore::skip_region() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  partitioner_.skip_region();
}

int64_t ActivationStore::movable_bytes(std::span<const Input> inputs) const {
  if (sharers_.size() == 1 && !copies_to(*pool_)) return 0;
  int64_t bytes = 0;
  for (const Input& input : inputs) {
    if (can_move(input)) bytes += static_cast<int64_t>(input.tensor.storage().nbytes());
  }
  return bytes;
}

bool ActivationStore::can_move(const Input& input) const {
  const at::Tensor& tensor = input.tensor;
  return tensor.defined() && !input.is_param && !input.fixed &&
         torch_ext::has_plain_storage(tensor) && tensor.device() == device_ && tensor.numel() > 0;
}

/// Whether even an input that is not partitioned is copied into `pool`.
bool ActivationStore::copies_to(const storage::OffloadPool& pool) const {
  return &pool == pool_.get() && (config_.contiguous || offloads());
}

Candidate ActivationStore::examine(const Input& input, const storage::OffloadPool& pool) const {
  Candidate candidate{input};
  if (!can_move(input)) return candidate;
  const at::Tensor& tensor = input.tensor;
  candidate.kept = find_recent(tensor);
  if (sharers_.size() > 1 || copies_to(pool)) {
    const TensorPacker& packing = candidate.packing.emplace(tensor);
    if (!candidate.kept || candidate.kept->partition_serial() != 0)
      candidate.bytes = packing.pack(tensor);
  }
  return candidate;
}

std::shared_ptr<CheckpointedInput> ActivationStore::find_recent(const at::Tensor& tensor) const {
  const auto [first, last] = recent_.equal_range(torch_ext::storage_id(tensor));
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    return entry.second.location.holds(tensor) && !entry.second.stamp.edited();
  });
  return found == last ? nullptr : found->second.input.lock();
}

void ActivationStore::plan_arena(std::span<const Candidate> candidates) {
  if (config_.regions == 0) return warn_of_growth("number_checkpoints is not set");
  if (live_batches_.use_count() - 1 > config_.regions) {
    warn_of_growth(
        fmt::format("there are more regions than number_checkpoints, {}", config_.regions));
  }
  int64_t region = 0;
  for (const Candidate& candidate : candidates) {
    if (candidate.kept || !candidate.packing) continue;
    region += device::Pool::room_for(CheckpointedInput::slice_size(
        candidate.bytes.numel(), candidate.partitioned ? sharers_.size() : 1));
  }
  if (region > 0 && !pool_->reserve(region * config_.regions))
    fail(
        "there is no room for an arena of {} bytes; lower "
        "activation_checkpointing.number_checkpoints",
        region * config_.regions);
}

std::shared_ptr<CheckpointedInput> ActivationStore::admit(const Candidate& candidate,
                                                          storage::OffloadPool& pool) {
  const auto& [tensor, is_param, fixed] = candidate.input;
  if (!tensor.defined() || is_param || !torch_ext::has_plain_storage(tensor)) {
    return std::make_shared<CheckpointedInput>(tensor, nullptr);
  }
  std::shared_ptr<CheckpointedInput> kept;
  if (candidate.packing && (candidate.partitioned || copies_to(pool))) {
    kept = std::make_shared<CheckpointedInput>(
        *candidate.packing, candidate.bytes,
        CheckpointedInput::Destination{pool, tracker_, candidate.partitioned ? sharers_ : Group(),
                                       candidate.partitioned ? ++partitioned_ : 0});
    writing_.push_back(kept);
  } else {
    const MemoryTier where = tensor.device() == device_ ? MemoryTier::device : MemoryTier::host;
    const size_t bytes = std::min(tensor.nbytes(), tensor.storage().nbytes());
    kept = std::make_shared<CheckpointedInput>(
        tensor, tracker_.track(MemoryKind::kept_inputs, where, static_cast<int64_t>(bytes)));
  }
  torch_ext::StorageId storage = torch_ext::storage_id(tensor);
  const auto [first, last] = recent_.equal_range(storage);
  const auto older = std::find_if(
      first, last, [&](const auto& entry) { return entry.second.location.holds(tensor); });
  if (older != last) recent_.erase(older);
  recent_.emplace(storage,
                  Recent{torch_ext::Location(tensor), torch_ext::VersionStamp(tensor), kept});
  return kept;
}

std::vector<at::Tensor> ActivationStore::fetch(const Batch& batch) {
  const std::scoped_lock lock(mutex_);
  keep_loaded(batch.inputs);
  finish_writes();
  std::vector<at::Tensor> tensors;
  tensors.reserve(batch.inputs.size());
  for (const auto& input : batch.inputs) tensors.push_back(input->get());
  const std::shared_ptr<Batch> next = batch.previous.lock();  // backward goes in reverse
  keep_loaded(next ? next->inputs : Inputs());
  return tensors;
}

void ActivationStore::finish_writes() {
  for (const auto& weak : std::exchange(writing_, {})) {
    if (const auto input = weak.lock()) input->finish_writing();
  }
}

void ActivationStore::keep_loaded(const Inputs& wanted) {
  for (const auto& weak : std::exchange(loaded_, {wanted.begin(), wanted.end()})) {
    const auto input = weak.lock();
    if (input && std::ranges::count(wanted, input) == 0) input->unload();
  }
  for (const auto& input : wanted) input->prefetch();
}

device::MemoryTracker::TrackedBytes ActivationStore::track_matmul_output(
    const at::Tensor& output) const {
  return tracker_.track(MemoryKind::kept_products, MemoryTier::device,
                        static_cast<int64_t>(output.nbytes()));
}

void ActivationStore::end_forward() {
  const std::scoped_lock lock(mutex_);
  recent_.clear();
  newest_.reset();
  partitioner_.end_forward();
}

void ActivationStore::finish_transfers() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  keep_loaded({});
  pool_->consolidate();
  settled_ = pool_->reserved() > 0;
}

void ActivationStore::warn_of_growth(std::string_view cause) {
  if (config_.contiguous && !std::exchange(warned_, true)) {
    log_.add(fmt::format(
        "warning: the arena of contiguous_memory_optimization grows as needed, because {}; set "
        "activation_checkpointing.number_checkpoints to the number of regions, or higher",
        cause));
  }
}

MemoryReport ActivationStore::memory_report() const {
  const std::scoped_lock lock(mutex_);
  MemoryReport report = tracker_.report();
  report(MemoryKind::kept_inputs, pool_->tier()).reserved = pool_->reserved();
  return report;
}

}  // namespace deepshard::activation
