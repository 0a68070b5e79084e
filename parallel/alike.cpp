#include <ATen/core/grad_mode.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/geometry.h>
#include <deepshard/device/operator_watch.h>
#include <deepshard/parallel/alike.h>

#include <algorithm>

namespace deepshard::parallel {
namespace {

/// Unlike processors may round differently, but other data or other masks differ far more.
bool is_replica(const at::Tensor& mine, const at::Tensor& first) {
  if (!mine.is_floating_point()) return mine.equal(first);
  const double tolerance = mine.element_size() < 4 ? 2e-2 : 1e-4;
  const at::Tensor wanted = first.to(at::kFloat).nan_to_num(0, 0, 0);
  const auto error = mine.to(at::kFloat).nan_to_num(0, 0, 0).sub(wanted).norm().item<double>();
  return error <= tolerance * wanted.norm().item<double>();
}

}  // namespace

void require_alike(const at::Tensor& values, const Group& group, const std::string& what) {
  const device::Unwatched unwatched;  // a replay need not repeat it
  const at::NoGradGuard no_grad;
  const Call call{"comparing " + what};
  const auto all_say = [&](int64_t mine) {
    return std::ranges::count(comm::gather_numbers(group, std::array{mine}, call.label), mine) ==
           group.size();
  };
  if (all_say(static_cast<int64_t>(device::fingerprint(device::element_bytes(values))))) return;
  const at::Tensor first = values.clone(at::MemoryFormat::Contiguous);
  group.broadcast(first, 0, call);
  if (all_say(is_replica(values, first) ? 1 : 0)) return;
  fail(
      "{} differs between tensor-parallel ranks; they need the same samples and the same seed, so "
      "choose both by mesh.data().rank()",
      what);
}

}  // namespace deepshard::parallel
