#include <deepshard/activation/store/partitioner.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <deepshard/device/deferred_asserts.h>

namespace deepshard::activation {
namespace {

constexpr int kMatchesToTrust = 3;
constexpr int64_t kAssumedEqual = 3;

void compare_deferred(const at::Tensor& bytes, const Group& sharers) {
  const at::Tensor local = torch_ext::fingerprint_on_device(bytes);
  const at::Tensor first = local.clone();
  sharers.broadcast(first, 0, {"a region's inputs"});
  device::deferred_asserts(bytes.device())
      ->add(
          local.ne(first),
          "a region's input was the same on all tensor-parallel ranks in the first passes, but no "
          "longer is; turn activation_checkpointing.partition_activations off");
}

}  // namespace

/// Only an input with the same bytes on all ranks can be reassembled from their slices.
void Partitioner::choose_partitions(std::span<Candidate> candidates) {
  std::vector<Record*> records;
  std::vector<int64_t> mine;
  const uint64_t region = mix(regions_in_pass_++, candidates.size());
  for (const Candidate& candidate : candidates) {
    const at::Tensor& tensor = candidate.input.tensor;
    const int64_t rank = candidate.packing ? tensor.dim() : -1;
    records.push_back(&records_[mix(mix(region, mine.size()), rank)]);
    mine.push_back(comparison_key(candidate, *records.back()));
  }
  const std::vector<int64_t> all = comm::gather_numbers(sharers_, mine, "a region's inputs");
  for (size_t i = 0; i < mine.size(); ++i) {
    if (mine[i] == 0) continue;
    bool matches = true;
    for (size_t at = i; at < all.size(); at += mine.size()) matches = matches && all[at] == mine[i];
    candidates[i].partitioned = matches;
    if (!matches) candidates[i].kept = nullptr;  // the other ranks would not join in gathering it
    if (mine[i] % 2 == 0) continue;
    records[i]->has_differed = records[i]->has_differed || !matches;
    records[i]->matches = std::min(records[i]->matches + 1, kMatchesToTrust);
    if (matches && (mine[i] & 3) == kAssumedEqual) compare_deferred(candidates[i].bytes, sharers_);
  }
}

/// Returns a number that must be equal on all ranks, or 0 if this rank will not partition the
/// input. The host cannot read a fingerprint without waiting for the accelerator. So on an
/// accelerator, an input that has matched a few times is assumed to match again, and a deferred
/// assert checks that.
int64_t Partitioner::comparison_key(const Candidate& candidate, const Record& record) const {
  if (candidate.kept) return 2 * candidate.kept->partition_serial();
  if (!candidate.packing) return 0;
  if (device::deferred_asserts(device_) != nullptr) {
    if (record.has_differed) return 0;
    if (record.matches == kMatchesToTrust) return 4 * candidate.bytes.numel() + kAssumedEqual;
  }
  return static_cast<int64_t>(torch_ext::fingerprint(candidate.bytes) << 2 | 1U);
}

}  // namespace deepshard::activation
