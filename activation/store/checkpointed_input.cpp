#include <ATen/ops/empty.h>
#include <deepshard/activation/store/checkpointed_input.h>
#include <fmt/format.h>

namespace deepshard::activation {
namespace {

at::Tensor counted(const at::Tensor& bytes, const device::MemoryTracker& tracker) {
  return torch_ext::with_owner(
      bytes, tracker.track(MemoryKind::kept_inputs, MemoryTier::device, bytes.numel()));
}

}  // namespace

CheckpointedInput::CheckpointedInput(at::Tensor tensor, device::MemoryTracker::TrackedBytes tracked)
    : original_(std::move(tensor)), tracked_(std::move(tracked)) {}

CheckpointedInput::CheckpointedInput(TensorPacker packing, const at::Tensor& bytes,
                                     Destination destination) {
  Copy& copy = copy_.emplace(
      Copy{std::move(packing), std::move(destination), bytes.device(), bytes.numel(), {}});
  storage::OffloadPool& pool = copy.where.pool;
  const at::Tensor slice = local_slice(copy, bytes);
  copy.block = pool.take(slice.numel());
  tracked_ = copy.where.tracker.track(MemoryKind::kept_inputs, pool.tier(), slice.numel());
  writing_ = copy.block.copy_from(slice);
  if (writing_) source_ = counted(bytes, copy.where.tracker);
}

int64_t CheckpointedInput::partition_serial() const {
  return copy_ && copy_->where.sharers.size() > 1 ? copy_->where.serial : 0;
}

void CheckpointedInput::finish_writing() {
  if (writing_) writing_->wait();
  writing_.reset();
  source_.reset();
}

void CheckpointedInput::prefetch() {
  if (!copy_ || loaded_.defined()) return;
  const Copy& copy = *copy_;
  const Group& sharers = copy.where.sharers;
  storage::OffloadPool& pool = copy.where.pool;
  const int64_t lead = copy.packing.lead();
  if (sharers.size() == 1 && lead == 0 && source_.defined()) {
    loaded_ = source_;  // the newest input is still on the device
    return;
  }
  if (sharers.size() == 1 && lead == 0 && pool.tier() == MemoryTier::device) {
    loaded_ = torch_ext::with_owner(
        copy.block.memory(),
        std::make_shared<std::pair<storage::OffloadedTensor, device::MemoryTracker::TrackedBytes>>(
            copy.block, tracked_));
    reading_ = copy.block.copy_to(loaded_);
    return;
  }
  finish_writing();
  const int64_t padded = slice_size(copy.size, sharers.size()) * sharers.size();
  loaded_ = counted(at::empty({lead + padded}, at::device(copy.device).dtype(at::kByte)),
                    copy.where.tracker);
  std::shared_ptr<storage::Transfer> reading =
      copy.block.copy_to(local_slice(copy, loaded_.narrow(0, lead, copy.size)));
  reading_ = reading;
  if (sharers.size() == 1) return;
  gathering_ = sharers.all_gather(
      loaded_.narrow(0, lead, padded),
      {fmt::format("backward: checkpointed input {}", copy.where.serial), true, [reading] {
         if (reading) reading->wait();
       }});
}

at::Tensor CheckpointedInput::get() {
  if (!copy_) return original_;
  if (gathering_) gathering_->wait();
  if (reading_) reading_->wait();
  gathering_.reset();
  reading_.reset();
  return copy_->packing.unpack(loaded_);
}

void CheckpointedInput::unload() {
  gathering_.reset();
  reading_.reset();
  loaded_.reset();
}

at::Tensor CheckpointedInput::local_slice(const Copy& copy, const at::Tensor& bytes) {
  const int64_t length = slice_size(copy.size, copy.where.sharers.size());
  const int rank = copy.where.sharers.rank();
  return bytes.slice(0, rank * length, (rank + 1) * length);
}

}  // namespace deepshard::activation
