#include <deepshard/activation/store.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/device/late_checks.h>
#include <deepshard/device/operator_watch.h>
#include <fmt/format.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

constexpr int kTrusted = 3;  // comparisons
constexpr int64_t kOnTrust = 3;

void compare_late(const at::Tensor& bytes, const Group& sharers) {
  const at::Tensor own = device::fingerprint_in_place(bytes);
  const at::Tensor first = own.clone();
  sharers.broadcast(first, 0, {"a region's inputs"});
  device::late_checks(bytes.device())
      ->add(
          own.ne(first),
          "a region's input was the same on all tensor-parallel ranks in the first passes, but no "
          "longer is; turn activation_checkpointing.partition_activations off");
}

}  // namespace

/// One region's inputs.
struct Store::Batch {
  std::shared_ptr<Store> store;  // first, so that the shelf outlives the inputs
  Inputs inputs;
  std::weak_ptr<Batch> previous;
  std::shared_ptr<bool> counted;
};

struct Store::Candidate {
  Input input;
  std::shared_ptr<KeptInput> kept{};  ///< by an earlier region
  std::optional<Packing> packing{};   ///< if it can be copied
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

Store::Store(ActivationConfig config, at::Device where, Group sharers)
    : config_(std::move(config)),
      device_(where),
      sharers_(std::move(sharers)),
      shelf_(Shelf::make(config_, where,
                         [this](const std::string& line) { log("warning: " + line); })),
      near_shelf_(Shelf::make({}, where, {})) {}

Fetch Store::keep(std::span<const Input> inputs, bool may_offload) {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  Shelf& shelf = may_offload || !offloads() ? *shelf_ : *near_shelf_;
  std::vector<Candidate> candidates;
  for (const Input& input : inputs) candidates.push_back(examine(input, shelf));
  if (sharers_.size() > 1) choose_partitions(candidates);

  const auto batch = std::make_shared<Batch>(Batch{shared_from_this(), {}, newest_, live_batches_});
  newest_ = batch;
  if (config_.contiguous) plan_arena(candidates);
  const int64_t reserved = shelf_->reserved();
  for (const Candidate& candidate : candidates) {
    batch->inputs.push_back(candidate.kept ? candidate.kept : admit(candidate, shelf));
  }
  if (settled_ && shelf_->reserved() > reserved)
    warn_of_growth("the kept inputs are larger than in earlier steps");
  return [batch] { return batch->store->fetch(*batch); };
}

void Store::pass_over() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  ++regions_in_pass_;
}

int64_t Store::movable_bytes(std::span<const Input> inputs) const {
  if (sharers_.size() == 1 && !copies_to(*shelf_)) return 0;
  int64_t bytes = 0;
  for (const Input& input : inputs) {
    if (can_move(input)) bytes += static_cast<int64_t>(input.tensor.storage().nbytes());
  }
  return bytes;
}

bool Store::can_move(const Input& input) const {
  const at::Tensor& tensor = input.tensor;
  return tensor.defined() && !input.weight && !input.fixed && device::has_plain_storage(tensor) &&
         tensor.device() == device_ && tensor.numel() > 0;
}

/// Whether even an input that is not partitioned goes there.
bool Store::copies_to(const Shelf& shelf) const {
  return &shelf == shelf_.get() && (config_.contiguous || offloads());
}

Store::Candidate Store::examine(const Input& input, const Shelf& shelf) const {
  Candidate candidate{input};
  if (!can_move(input)) return candidate;
  const at::Tensor& tensor = input.tensor;
  candidate.kept = find_recent(tensor);
  if (sharers_.size() > 1 || copies_to(shelf)) {
    const Packing& packing = candidate.packing.emplace(tensor);
    if (!candidate.kept || candidate.kept->partition_serial() != 0)
      candidate.bytes = packing.pack(tensor);
  }
  return candidate;
}

std::shared_ptr<KeptInput> Store::find_recent(const at::Tensor& tensor) const {
  const auto [first, last] = recent_.equal_range(tensor.storage().unsafeGetStorageImpl());
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    return entry.second.location.holds(tensor) && !entry.second.stamp.edited();
  });
  return found == last ? nullptr : found->second.input.lock();
}

/// Only inputs with the same bytes on all ranks can be put together from their slices.
void Store::choose_partitions(std::span<Candidate> candidates) {
  std::vector<Record*> records;
  std::vector<int64_t> mine;
  const uint64_t region = device::mix(regions_in_pass_++, candidates.size());
  for (const Candidate& candidate : candidates) {
    const at::Tensor& tensor = candidate.input.tensor;
    const int64_t rank = candidate.packing ? tensor.dim() : -1;
    records.push_back(&records_[device::mix(device::mix(region, mine.size()), rank)]);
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
int64_t Store::vouch_for(const Candidate& candidate, const Record& record) const {
  if (candidate.kept) return 2 * candidate.kept->partition_serial();
  if (!candidate.packing) return 0;
  if (device::late_checks(device_) != nullptr) {
    if (record.unlike) return 0;
    if (record.alike == kTrusted) return 4 * candidate.bytes.numel() + kOnTrust;
  }
  return static_cast<int64_t>(device::fingerprint(candidate.bytes) << 2 | 1U);
}

void Store::plan_arena(std::span<const Candidate> candidates) {
  if (config_.regions == 0) return warn_of_growth("number_checkpoints is not set");
  if (live_batches_.use_count() - 1 > config_.regions) {
    warn_of_growth(
        fmt::format("there are more regions than number_checkpoints, {}", config_.regions));
  }
  int64_t region = 0;
  for (const Candidate& candidate : candidates) {
    if (candidate.kept || !candidate.packing) continue;
    region += device::Pool::room_for(KeptInput::slice_size(
        candidate.bytes.numel(), candidate.partitioned ? sharers_.size() : 1));
  }
  if (region > 0) shelf_->plan(region * config_.regions);
}

std::shared_ptr<KeptInput> Store::admit(const Candidate& candidate, Shelf& shelf) {
  const auto& [tensor, weight, fixed] = candidate.input;
  if (!tensor.defined() || weight || !device::has_plain_storage(tensor)) {
    return std::make_shared<KeptInput>(tensor, nullptr);
  }
  std::shared_ptr<KeptInput> kept;
  if (candidate.packing && (candidate.partitioned || copies_to(shelf))) {
    kept = std::make_shared<KeptInput>(
        *candidate.packing, candidate.bytes,
        KeptInput::Destination{shelf, ledger_, candidate.partitioned ? sharers_ : Group(),
                               candidate.partitioned ? ++partitioned_ : 0});
    writing_.push_back(kept);
  } else {
    const MemoryTier tier = tensor.device() == device_ ? MemoryTier::device : MemoryTier::host;
    const size_t bytes = std::min(tensor.nbytes(), tensor.storage().nbytes());
    kept = std::make_shared<KeptInput>(
        tensor, ledger_.claim(MemoryKind::kept_inputs, tier, static_cast<int64_t>(bytes)));
  }
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const auto [first, last] = recent_.equal_range(storage);
  const auto older = std::find_if(
      first, last, [&](const auto& entry) { return entry.second.location.holds(tensor); });
  if (older != last) recent_.erase(older);
  recent_.emplace(storage, Recent{device::Location(tensor), device::VersionStamp(tensor), kept});
  return kept;
}

std::vector<at::Tensor> Store::fetch(const Batch& batch) {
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

void Store::finish_writes() {
  for (const auto& weak : std::exchange(writing_, {})) {
    if (const auto input = weak.lock()) input->finish_writing();
  }
}

void Store::keep_loaded(const Inputs& wanted) {
  for (const auto& weak : std::exchange(loaded_, {wanted.begin(), wanted.end()})) {
    const auto input = weak.lock();
    if (input && std::ranges::count(wanted, input) == 0) input->unload();
  }
  for (const auto& input : wanted) input->prefetch();
}

device::Ledger::Claim Store::claim_product(const at::Tensor& product) const {
  return ledger_.claim(MemoryKind::kept_products, MemoryTier::device,
                       static_cast<int64_t>(product.nbytes()));
}

void Store::end_forward() {
  const std::scoped_lock lock(mutex_);
  recent_.clear();
  newest_.reset();
  regions_in_pass_ = 0;
}

void Store::settle() {
  const std::scoped_lock lock(mutex_);
  finish_writes();
  keep_loaded({});
  shelf_->consolidate();
  settled_ = shelf_->reserved() > 0;
}

void Store::warn_of_growth(std::string_view cause) {
  if (config_.contiguous && !std::exchange(warned_, true)) {
    log(fmt::format(
        "warning: the arena of contiguous_memory_optimization grows as needed, because {}; set "
        "activation_checkpointing.number_checkpoints to the number of regions, or higher",
        cause));
  }
}

void Store::log(std::string line) {
  const std::scoped_lock lock(mutex_);
  lines_.push_back(std::move(line));
}

std::vector<std::string> Store::take_lines() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(lines_, {});
}

MemoryReport Store::memory_report() const {
  const std::scoped_lock lock(mutex_);
  MemoryReport report = ledger_.report();
  report(MemoryKind::kept_inputs, shelf_->tier()).reserved = shelf_->reserved();
  return report;
}

}  // namespace deepshard::activation
