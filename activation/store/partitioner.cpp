#include <deepshard/activation/store/partitioner.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <deepshard/device/deferred_asserts.h>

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

/// Only inputs with the same bytes on all ranks can be put together from their slices.
void Partitioner::choose_partitions(std::span<Candidate> candidates) {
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
int64_t Partitioner::vouch_for(const Candidate& candidate, const Record& record) const {
  if (candidate.kept) return 2 * candidate.kept->partition_serial();
  if (!candidate.packing) return 0;
  if (device::deferred_asserts(device_) != nullptr) {
    if (record.unlike) return 0;
    if (record.alike == kTrusted) return 4 * candidate.bytes.numel() + kOnTrust;
  }
  return static_cast<int64_t>(torch_ext::fingerprint(candidate.bytes) << 2 | 1U);
}

}  // namespace deepshard::activation
