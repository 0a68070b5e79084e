#include <deepshard/activation/store/store.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/identity.h>
#include <fmt/format.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

constexpr int kTrusted = 3;  // comparisons
constexpr int64_t kOnTrust = 3;

void compare_late(const at::Tensor& bytes, const Group& sharers) {
  const at::Tensor own = torch_ext::fingerprint_in_place(bytes);
  const at::Tensor first = own.clone();
  sharers.broadcast(first, 0, {"a region's inputs"});
  device::deferred_asserts(bytes.device())
      ->add(
          own.ne(first),
          "a region's input was the same on all tensor-parallel ranks in the first passes, but no "
          "longer is; turn activation_checkpointing.partition_activations off");
}

}  // namespace

/// One region's inputs.
struct ActivationStore::Batch {
  std::shared_ptr<ActivationStore> store;  // first, so that the shelf outlives the inputs
  Inputs inputs;
  std::weak_ptr<Batch> previous;
  std::shared_ptr<bool> counted;
};

struct ActivationStore::Candidate {
  Input input;
  std::shared_ptr<CheckpointedInput> kept{};  ///< by an earlier region
  std::optional<TensorPacker> packing{};      ///< if it can be copied
  at::Tensor bytes{};
  bool partitioned = false;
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
      tier_(OffloadTier::make(config_, where,
                              [this](const std::string& line) { log("warning: " + line); })),
      device_tier_(OffloadTier::make({}, where, {})) {}

Fetch ActivationStore::keep(std::span<const Input> inputs, bool may_offload) {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  OffloadTier& tier = may_offload || !offloads() ? *tier_ : *device_tier_;
  std::vector<Candidate> candidates;
  for (const Input& input : inputs) candidates.push_back(examine(input, tier));
  if (sharers_.size() > 1) choose_partitions(candidates);

  const auto batch = std::make_shared<Batch>(Batch{shared_from_this(), {}, newest_, live_batches_});
  newest_ = batch;
  if (config_.contiguous) plan_arena(candidates);
  const int64_t reserved = tier_->reserved();
  for (const Candidate& candidate : candidates) {
    batch->inputs.push_back(candidate.kept ? candidate.kept : admit(candidate, tier));
  }
  if (settled_ && tier_->reserved() > reserved)
    warn_of_growth("the kept inputs are larger than in earlier steps");
  return [batch] { return batch->store->fetch(*batch); };
}

void ActivationStore::pass_over() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  ++regions_in_pass_;
}

int64_t ActivationStore::movable_bytes(std::span<const Input> inputs) const {
  if (sharers_.size() == 1 && !copies_to(*tier_)) return 0;
  int64_t bytes = 0;
  for (const Input& input : inputs) {
    if (can_move(input)) bytes += static_cast<int64_t>(input.tensor.storage().nbytes());
  }
  return bytes;
}

bool ActivationStore::can_move(const Input& input) const {
  const at::Tensor& tensor = input.tensor;
  return tensor.defined() && !input.weight && !input.fixed &&
         torch_ext::has_plain_storage(tensor) && tensor.device() == device_ && tensor.numel() > 0;
}

/// Whether even an input that is not partitioned goes there.
bool ActivationStore::copies_to(const OffloadTier& tier) const {
  return &tier == tier_.get() && (config_.contiguous || offloads());
}

ActivationStore::Candidate ActivationStore::examine(const Input& input,
                                                    const OffloadTier& tier) const {
  Candidate candidate{input};
  if (!can_move(input)) return candidate;
  const at::Tensor& tensor = input.tensor;
  candidate.kept = find_recent(tensor);
  if (sharers_.size() > 1 || copies_to(tier)) {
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

/// Only inputs with the same bytes on all ranks can be put together from their slices.
void ActivationStore::choose_partitions(std::span<Candidate> candidates) {
  std::vector<Record*> records;
  std::vector<int64_t> mine;
  const uint64_t region = mix(regions_in_pass_++, candidates.size());
  for (const Candidate& candidate : candidates) {
    const at::Tensor& tensor = candidate.input.tensor;
    const int64_t rank = candidate.packing ? tensor.dim() : -1;
    records.push_back(&records_[mix(mix(region, mine.size()), rank)]);
    mine.push_back(vouch_for(candidate, *records.back()));
  }
  const std::vector<int64_t> all = comm::gather_numbers(sharers_, mine, "a region's inputs");
  for (size_t i = 0; i < mine.size(); ++i) {
    if (mine[i] == 0) continue;
    bool alike = true;
    for (size_t at = i; at < all.size(); at += mine.size()) alike = alike && all[at] == mine[i];
    candidates[i].partitioned = alike;
    if (!alike) candidates[i].kept = nullptr;  // the other ranks would not join in gathering it
    if (mine[i] % 2 == 0) continue;
    records[i]->unlike = records[i]->unlike || !alike;
    records[i]->alike = std::min(records[i]->alike + 1, kTrusted);
    if (alike && (mine[i] & 3) == kOnTrust) compare_late(candidates[i].bytes, sharers_);
  }
}

/// What must be equal on all ranks, or 0 if this one will not partition the input. The host cannot
/// read a fingerprint without waiting for the accelerator, so there an input is soon taken to be as
/// it was before, and that is checked late.
int64_t ActivationStore::vouch_for(const Candidate& candidate, const Record& record) const {
  if (candidate.kept) return 2 * candidate.kept->partition_serial();
  if (!candidate.packing) return 0;
  if (device::deferred_asserts(device_) != nullptr) {
    if (record.unlike) return 0;
    if (record.alike == kTrusted) return 4 * candidate.bytes.numel() + kOnTrust;
  }
  return static_cast<int64_t>(torch_ext::fingerprint(candidate.bytes) << 2 | 1U);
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
  if (region > 0) tier_->plan(region * config_.regions);
}

std::shared_ptr<CheckpointedInput> ActivationStore::admit(const Candidate& candidate,
                                                          OffloadTier& tier) {
  const auto& [tensor, weight, fixed] = candidate.input;
  if (!tensor.defined() || weight || !torch_ext::has_plain_storage(tensor)) {
    return std::make_shared<CheckpointedInput>(tensor, nullptr);
  }
  std::shared_ptr<CheckpointedInput> kept;
  if (candidate.packing && (candidate.partitioned || copies_to(tier))) {
    kept = std::make_shared<CheckpointedInput>(
        *candidate.packing, candidate.bytes,
        CheckpointedInput::Destination{tier, tracker_, candidate.partitioned ? sharers_ : Group(),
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
    const at::Tensor& product) const {
  return tracker_.track(MemoryKind::kept_products, MemoryTier::device,
                        static_cast<int64_t>(product.nbytes()));
}

void ActivationStore::end_forward() {
  const std::scoped_lock lock(mutex_);
  recent_.clear();
  newest_.reset();
  regions_in_pass_ = 0;
}

void ActivationStore::settle() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  keep_loaded({});
  tier_->consolidate();
  settled_ = tier_->reserved() > 0;
}

void ActivationStore::warn_of_growth(std::string_view cause) {
  if (config_.contiguous && !std::exchange(warned_, true)) {
    log(fmt::format(
        "warning: the arena of contiguous_memory_optimization grows as needed, because {}; set "
        "activation_checkpointing.number_checkpoints to the number of regions, or higher",
        cause));
  }
}

void ActivationStore::log(std::string line) {
  const std::scoped_lock lock(mutex_);
  lines_.push_back(std::move(line));
}

std::vector<std::string> ActivationStore::take_lines() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(lines_, {});
}

MemoryReport ActivationStore::memory_report() const {
  const std::scoped_lock lock(mutex_);
  MemoryReport report = tracker_.report();
  report(MemoryKind::kept_inputs, tier_->tier()).reserved = tier_->reserved();
  return report;
}

}  // namespace deepshard::activation
