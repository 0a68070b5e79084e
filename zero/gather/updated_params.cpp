#include <c10/core/InferenceMode.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/updated_params.h>
#include <fmt/format.h>

namespace deepshard::zero {

void UpdatedParams::start(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  pending_[bucket] = record.ranks.shard.all_gather(
      record.full,
      {.label = "step: updated parameters", .background = true, .second_stream = true});
  for (const Member& member : record.layout.members) {
    const Param& param = flat_.params()[member.item];
    torch_ext::free_storage(
        param.place.storage(),
        fmt::format("The parameter {} is still being gathered after the optimizer step. Read it "
                    "inside Engine::forward or Engine::with_whole_weights, or turn "
                    "deepshard.overlap_param_gather off.",
                    param.name()));
  }
}

void UpdatedParams::await(size_t bucket) {
  const auto entry = pending_.extract(bucket);
  if (entry.empty()) return;
  const c10::InferenceMode ordinary_tensors(false);
  const torch_ext::NoDispatchGuard no_dispatch;
  for (const Member& member : flat_.buckets()[bucket].layout.members)
    flat_.bind_storage(member.item);
  entry.mapped().wait();
}

void UpdatedParams::await_all() {
  std::exception_ptr failure;
  while (!pending_.empty()) {
    try {
      await(pending_.begin()->first);
    } catch (const std::exception&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace deepshard::zero
