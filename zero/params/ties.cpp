#include <ATen/ops/from_blob.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/zero/params/replicas.h>
#include <deepshard/zero/params/ties.h>

namespace deepshard::zero {

void require_equal_ties(const FlatParams& flat, std::string_view complaint) {
  if (flat.mesh().pipeline().size() == 1) return;
  std::string fault;
  for (const size_t param : flat.tied()) {
    const Param& record = flat.params()[param];
    const storage::OffloadedTensor& shard = flat.buckets()[record.bucket].shard;
    const Replica local(record.name(),
                        shard.defined() ? shard.read(flat.device()) : flat.tensors()[param]);
    const at::Tensor first = local.fingerprint.clone();
    flat.tied_group_of(param)->broadcast(first, 0, {"comparing tied parameter " + local.name});
    const std::string reason = fmt::format("tied parameter {} {}", local.name, complaint);
    if (auto* asserts = device::deferred_asserts(flat.device())) {
      asserts->add(first.ne(local.fingerprint), reason);
    } else if (fault.empty() && !first.equal(local.fingerprint)) {
      fault = reason;
    }
  }
  comm::fail_together(
      flat.mesh().world(),
      [&] {
        if (!fault.empty()) throw Error(fault);
      },
      "comparing tied parameters");
}

bool is_used_on_any_stage(const FlatParams& flat, size_t param, bool used) {
  const Param& record = flat.params()[param];
  const Group& tied_group = *flat.tied_group_of(param);
  std::array<int64_t, 3> sums{used ? 1 : 0, flat.tensors()[param].requires_grad() ? 1 : 0,
                              flat.buckets()[record.bucket].frozen ? 1 : 0};
  tied_group.all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kLong),
                        {"step: the use of tied parameter " + record.name()});
  if (sums[1] % tied_group.size() != 0 || sums[2] % tied_group.size() != 0)
    fail("tied parameter {} is frozen on only some of its stages; freeze it on all, or on none",
         record.name());
  return sums[0] > 0;
}

}  // namespace deepshard::zero
