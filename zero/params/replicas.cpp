#include <ATen/ops/stack.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/zero/params/replicas.h>

namespace deepshard::zero {

Replica::Replica(std::string its_name, const at::Tensor& tensor, const Placement& placement)
    : name(std::move(its_name)),
      fingerprint(torch_ext::fingerprint_on_device(torch_ext::element_bytes(tensor))),
      is_expert_parallel(placement.is_expert_parallel()) {}

void require_equal(std::span<const Replica> replicas, const Group& group, const Group& world,
                   std::string_view complaint) {
  if (group.size() == 1) return;
  std::vector<at::Tensor> fingerprints;
  std::vector<std::string> reasons;
  for (const Replica& replica : replicas) {
    fingerprints.push_back(replica.fingerprint);
    reasons.push_back(fmt::format("{} {}", replica.name, complaint));
  }
  if (auto* asserts = fingerprints.empty()
                          ? nullptr
                          : device::deferred_asserts(fingerprints.front().device())) {
    const at::Tensor local = at::stack(fingerprints);
    const at::Tensor all = local.repeat({group.size(), 1});
    group.all_gather(all, {"comparing replicas"});
    return asserts->add(all.ne(local).any(0), [reasons](size_t i) { return reasons[i]; });
  }
  std::vector<int64_t> mine;
  mine.reserve(fingerprints.size());
  for (const at::Tensor& fingerprint : fingerprints) mine.push_back(fingerprint.item<int64_t>());
  const std::vector<int64_t> all = comm::gather_numbers(group, mine, "comparing replicas");
  comm::fail_together(world, [&] {
    for (size_t i = 0; i < mine.size(); ++i) {
      if (mine[i] != all[i]) throw Error(reasons[i]);
    }
  });
}

void require_equal_copies(std::span<const Replica> replicas, const Mesh& mesh,
                          std::string_view complaint, Group ZeroGroups::* which) {
  for (const bool of_experts : {false, true}) {
    if (of_experts && mesh.expert().size() == 1) return;
    std::vector<Replica> some;
    for (const Replica& replica : replicas) {
      if (replica.is_expert_parallel == of_experts) some.push_back(replica);
    }
    require_equal(some, mesh.zero_groups(of_experts).*which, mesh.stage(), complaint);
  }
}

void require_equal_constant(const NamedTensor& entry, const Mesh& mesh) {
  if (mesh.tensor().size() == 1 || entry.placement.is_tensor_parallel() ||
      !torch_ext::has_plain_storage(entry.tensor))
    return;
  require_equal(std::array{Replica(entry.name(), entry.tensor)}, mesh.tensor(), mesh.stage(),
                "differs between tensor-parallel ranks; build the model in the engine's factory, "
                "or register it as split");
}

bool broadcast_if_different(const at::Tensor& values, const Group& group,
                            const std::string& label) {
  if (group.size() == 1) return false;
  const auto mine = static_cast<int64_t>(torch_ext::fingerprint(torch_ext::element_bytes(values)));
  const std::vector<int64_t> all = comm::gather_numbers(
      group, std::array{mine}, fmt::format("{}, of {} bytes", label, values.nbytes()));
  if (std::ranges::count(all, mine) != group.size()) group.broadcast(values, 0, {label});
  return mine != all.front();
}

void replicate(const NamedTensor& entry, const Group& group) {
  const at::Tensor& tensor = entry.tensor;
  if (group.size() > 1) {
    const bool sparse = tensor.layout() != at::kStrided;
    const at::Tensor local = sparse ? tensor.to_dense() : tensor.contiguous();
    const at::Tensor first = local.clone();
    group.broadcast(first, 0, {"the first value of " + entry.name()});
    // Constants are often expanded or sparse, and those cannot be written to.
    if (!first.equal(local)) {
      if (sparse)
        fail("{} is sparse, and differs from rank 0's; build it alike on all ranks", entry.name());
      if (tensor.is_non_overlapping_and_dense()) {
        tensor.copy_(first);
      } else {
        tensor.set_data(first);
      }
    }
  }
  if (entry.type != tensor.scalar_type()) tensor.set_data(tensor.to(entry.type));
}

}  // namespace deepshard::zero
