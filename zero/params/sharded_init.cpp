#include <ATen/ops/empty.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/params/replicas.h>
#include <deepshard/zero/params/sharded_init.h>

#include <algorithm>
#include <set>
#include <unordered_set>

namespace deepshard::zero {
namespace {

constexpr size_t kSmallestSharded = size_t{64} << 10;
constexpr int64_t kMostFullElements = int64_t{16} << 20;

c10::Storage lock(const torch_ext::WeakStorage& name) { return {name.lock()}; }

}  // namespace

ShardedInit::ShardedInit(const ZeroConfig& config, Group group)
    : group_(std::move(group)),
      allocator_(config.offload_param, "offload_param", {}),
      budget_(4 * std::min(kMostFullElements, config.max_live_parameters)) {}

void ShardedInit::dispatch(torch_ext::OperatorCall& call) {
  if (deferred_.run_conversion(call)) return;
  std::set<int64_t> in_use;
  const auto touch = [&](Entries::iterator entry) {
    entries_.splice(entries_.end(), entries_, entry);
    in_use.insert(entry->serial);
  };
  std::set<torch_ext::StorageId> inputs;
  call.for_each_input([&](const at::Tensor& tensor, bool /*written*/) {
    if (torch_ext::has_plain_storage(tensor)) inputs.insert(torch_ext::storage_id(tensor));
    if (!torch_ext::reads_no_data(call.op()) && deferred_.materialize(tensor)) track(tensor);
    const auto entry = find(tensor);
    if (entry == entries_.end()) return;
    if (!entry->full) join(*entry);
    touch(entry);
  });
  call.run();
  call.for_each_result([&](const at::Tensor& tensor) {
    if (!torch_ext::has_plain_storage(tensor) || tensor.storage().nbytes() < kSmallestSharded)
      return;
    torch_ext::StorageId storage = torch_ext::storage_id(tensor);
    if (!inputs.contains(storage) && !index_.contains(storage)) touch(track(tensor));
  });
  if (!in_use.empty()) shard_until_within_budget(in_use.size());
}

void ShardedInit::set_values(const at::Tensor& tensor, const DeferredValues& values) {
  const at::NoGradGuard no_grad;
  ShardedInit* const init = active();
  if (init != nullptr && init->defer(tensor, values)) return;
  if (init != nullptr) init->gather({tensor});
  const torch_ext::NoDispatchGuard no_dispatch;
  values.write(tensor.detach().view(-1), {0, tensor.numel()});
}

std::optional<DeferredValues> ShardedInit::deferred_values(const at::Tensor& tensor) {
  const ShardedInit* const init = active();
  const DeferredValues* const values = init != nullptr ? init->deferred_.find(tensor) : nullptr;
  return values != nullptr ? std::optional(*values) : std::nullopt;
}

std::optional<DeferredValues> ShardedInit::take_deferred(const at::Tensor& tensor) {
  const DeferredValues* const found = deferred_.find(tensor);
  if (found == nullptr) return std::nullopt;
  DeferredValues values = *found;
  deferred_.erase(tensor);
  return values;
}

ShardedInit* ShardedInit::active() {
  for (torch_ext::DispatchMode* mode : torch_ext::current_pass().observers) {
    if (auto* init = dynamic_cast<ShardedInit*>(mode)) return init;
  }
  return nullptr;
}

/// Returns false for a small tensor. It also does if the ranks' values differ, because rank 0's
/// must then replace the others'.
bool ShardedInit::defer(const at::Tensor& tensor, const DeferredValues& values) {
  if (tensor.nbytes() < kSmallestSharded) return false;
  const torch_ext::NoDispatchGuard no_dispatch;
  const auto mine = static_cast<int64_t>(values.identity);
  const auto all = comm::gather_numbers(group_, std::array{mine}, "building the model: its values");
  if (std::ranges::count(all, mine) != group_.size()) return false;
  if (const auto entry = find(tensor); entry != entries_.end()) {
    index_.erase(torch_ext::storage_id(tensor));
    entries_.erase(entry);
  }
  deferred_.add(tensor, values);
  return true;
}

ShardedInit::Entries::iterator ShardedInit::track(const at::Tensor& tensor) {
  entries_.push_back({torch_ext::weak_storage(tensor),
                      static_cast<int64_t>(tensor.storage().nbytes()), ++serial_});
  return index_[torch_ext::storage_id(tensor)] = std::prev(entries_.end());
}

void ShardedInit::restore(const at::Tensor& tensor) {
  deferred_.materialize(tensor);
  const auto entry = find(tensor);
  if (entry == entries_.end()) return;
  if (!entry->full) join(*entry);
  index_.erase(torch_ext::storage_id(entry->storage));
  entries_.erase(entry);
}

void ShardedInit::gather(const std::vector<at::Tensor>& tensors) {
  const torch_ext::NoDispatchGuard no_dispatch;
  for (const at::Tensor& tensor : tensors) {
    if (deferred_.materialize(tensor)) track(tensor);
    const auto entry = find(tensor);
    if (entry == entries_.end()) continue;
    if (!entry->full) join(*entry);
    entries_.splice(entries_.end(), entries_, entry);
  }
}

void ShardedInit::finish(const Group& world, const std::vector<at::Tensor>& kept) {
  std::unordered_set<torch_ext::StorageId> stay;
  for (const at::Tensor& tensor : kept) stay.insert(torch_ext::storage_id(tensor));
  deferred_.materialize_all();
  bool lost = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const torch_ext::StorageId storage = torch_ext::storage_id(entry->storage);
    if (stay.contains(storage)) {
      ++entry;
      continue;
    }
    if (!entry->storage.expired()) {
      if (!entry->full) join(*entry);
      lost = lost || entry->overwritten;
    }
    index_.erase(storage);
    entry = entries_.erase(entry);
  }
  comm::fail_together(world, [&] {
    if (lost)
      fail(
          "the factory made a large tensor that is not part of the model, and differs between "
          "ranks; at stage 3, make such tensors outside the factory");
  });
}

ShardedInit::Entries::iterator ShardedInit::find(const at::Tensor& tensor) {
  if (!torch_ext::has_plain_storage(tensor)) return entries_.end();
  const auto found = index_.find(torch_ext::storage_id(tensor));
  return found == index_.end() ? entries_.end() : found->second;
}

void ShardedInit::shard_until_within_budget(size_t in_use) {
  const auto forget_if_dead = [&](const Entry& entry) {
    return entry.storage.expired() && index_.erase(torch_ext::storage_id(entry.storage)) > 0;
  };
  // The full entries are the newest, and few. The others are too many to visit every time.
  if (++calls_ % (1 + entries_.size() / 64) == 0) entries_.remove_if(forget_if_dead);
  int64_t full = 0;
  size_t left = 0;
  auto entry = entries_.end();
  while (entry != entries_.begin() && std::prev(entry)->full) {
    if (forget_if_dead(*--entry)) {
      entry = entries_.erase(entry);
    } else {
      full += entry->bytes;
      ++left;
    }
  }
  for (; left > in_use && full > budget_; --left, ++entry) {
    full -= entry->bytes;
    cut(*entry);
  }
}

void ShardedInit::cut(Entry& entry) {
  const c10::Storage storage = lock(entry.storage);
  const at::Tensor bytes = torch_ext::storage_bytes(storage);
  if (std::exchange(entry.bytes, bytes.numel()) != bytes.numel())
    entry.shard = {};  // it was resized
  if (broadcast_if_different(
          bytes, group_,
          fmt::format("building the model: sharding its large tensor {}", entry.serial)))
    entry.overwritten = true;

  const int64_t length = (entry.bytes + group_.size() - 1) / group_.size();
  const at::Tensor mine = bytes.slice(0, group_.rank() * length, (group_.rank() + 1) * length);
  if (!entry.shard.defined())
    entry.shard = allocator_.zeros(mine.numel(), mine.options(), MemoryKind::weights);
  entry.shard.write(mine);
  torch_ext::free_storage(
      storage,
      "This tensor was cut into shards while the model was being built at ZeRO stage 3. Only "
      "operators can use it; to fill it from raw memory, use copy_(from_blob(...)).");
  entry.full = false;
}

void ShardedInit::join(Entry& entry) {
  const c10::Storage storage = lock(entry.storage);
  const int64_t length = (entry.bytes + group_.size() - 1) / group_.size();
  const at::Tensor full =
      at::empty({length * group_.size()}, at::device(storage.device()).dtype(at::kByte));
  full.narrow(0, group_.rank() * length, entry.shard.size())
      .copy_(entry.shard.read(storage.device()));
  group_.all_gather(
      full, {fmt::format("building the model: gathering its large tensor {}", entry.serial)});
  torch_ext::rebind_storage_permanently(storage, full.narrow(0, 0, entry.bytes));
  entry.full = true;
}

}  // namespace deepshard::zero
