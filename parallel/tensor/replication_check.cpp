#include <ATen/core/grad_mode.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/parallel/tensor/replication_check.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>

#include <algorithm>

namespace deepshard::parallel {
namespace {

/// Compares with a tolerance. Different processors may round differently, but other data or other
/// masks differ far more.
at::Tensor differs(const at::Tensor& mine, const at::Tensor& first) {
  if (!mine.is_floating_point()) return mine.ne(first).any();
  const double tolerance = mine.element_size() < 4 ? 2e-2 : 1e-4;
  const at::Tensor wanted = first.to(at::kFloat).nan_to_num(0, 0, 0);
  return mine.to(at::kFloat)
      .nan_to_num(0, 0, 0)
      .sub(wanted)
      .norm()
      .gt(wanted.norm().mul(tolerance));
}

}  // namespace

void require_equal_across_ranks(const at::Tensor& values, const Group& group,
                                const std::string& what) {
  const torch_ext::NoDispatchGuard no_dispatch;  // a recomputation need not repeat it
  const at::NoGradGuard no_grad;
  const CollectiveOptions call{"comparing " + what};
  const auto equal_on_all_ranks = [&](int64_t mine) {
    return std::ranges::count(comm::gather_numbers(group, std::array{mine}, call.label), mine) ==
           group.size();
  };
  device::DeferredAsserts* const deferred = device::deferred_asserts(values.device());
  if (deferred == nullptr && equal_on_all_ranks(static_cast<int64_t>(
                                 torch_ext::fingerprint(torch_ext::element_bytes(values)))))
    return;
  const at::Tensor first = values.clone(at::MemoryFormat::Contiguous);
  group.broadcast(first, 0, call);
  const at::Tensor failed = differs(values, first);
  const std::string reason = fmt::format(
      "{} differs between {}-parallel ranks; they need the same samples and the same seed, so "
      "choose both by mesh.data().rank()",
      what, comm::samples_of(group) == comm::Samples::split ? "sequence" : "tensor");
  if (deferred != nullptr) return deferred->add(failed, reason);
  const bool differs_here = failed.item<bool>();
  if (!equal_on_all_ranks(differs_here ? 0 : 1) || differs_here) throw Error(reason);
}

}  // namespace deepshard::parallel
