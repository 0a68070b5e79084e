#include <ATen/ops/from_blob.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/late_checks.h>
#include <deepshard/zero/replicas.h>
#include <deepshard/zero/ties.h>

namespace deepshard::zero {

void require_equal_ties(const FlatWeights& flat, std::string_view complaint) {
  if (flat.mesh().pipeline().size() == 1) return;
  std::string fault;
  for (const size_t weight : flat.tied()) {
    const Weight& record = flat.weights()[weight];
    const Resting& shard = flat.buckets()[record.bucket].shard;
    const Replica own(record.name(),
                      shard.defined() ? shard.read(flat.device()) : flat.tensors()[weight]);
    const at::Tensor first = own.fingerprint.clone();
    flat.holders_of(weight)->broadcast(first, 0, {"comparing tied weight " + own.name});
    const std::string reason = fmt::format("tied weight {} {}", own.name, complaint);
    if (auto* late = device::late_checks(flat.device())) {
      late->add(first.ne(own.fingerprint), reason);
    } else if (fault.empty() && !first.equal(own.fingerprint)) {
      fault = reason;
    }
  }
  comm::fail_together(
      flat.mesh().world(),
      [&] {
        if (!fault.empty()) throw Error(fault);
      },
      "comparing tied weights");
}

bool is_used_on_any_stage(const FlatWeights& flat, size_t weight, bool used) {
  const Weight& record = flat.weights()[weight];
  const Group& holders = *flat.holders_of(weight);
  std::array<int64_t, 3> sums{used ? 1 : 0, flat.tensors()[weight].requires_grad() ? 1 : 0,
                              flat.buckets()[record.bucket].dormant ? 1 : 0};
  holders.all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kLong),
                     {"step: the use of tied weight " + record.name()});
  if (sums[1] % holders.size() != 0 || sums[2] % holders.size() != 0)
    fail("tied weight {} is frozen on only some of its stages; freeze it on all, or on none",
         record.name());
  return sums[0] > 0;
}

}  // namespace deepshard::zero
