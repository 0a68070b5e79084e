#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/geometry.h>
#include <deepshard/zero/replicas.h>

namespace deepshard::zero {

void require_equal(std::span<const Replica> replicas, const Group& group, const Group& world,
                   std::string_view complaint) {
  if (group.size() == 1) return;
  std::vector<int64_t> mine;
  for (const Replica& replica : replicas) {
    mine.push_back(
        static_cast<int64_t>(device::fingerprint(device::element_bytes(replica.tensor))));
  }
  const std::vector<int64_t> all = comm::gather_numbers(group, mine, "comparing replicas");
  comm::fail_together(world, [&] {
    for (size_t i = 0; i < mine.size(); ++i) {
      if (mine[i] != all[i]) fail("{} {}", replicas[i].name, complaint);
    }
  });
}

void require_equal_constants(const Inventory& inventory, const Mesh& mesh) {
  std::vector<Replica> replicas;
  for (const auto* list : {&inventory.frozen, &inventory.buffers}) {
    for (const NamedTensor& entry : *list) {
      if (!entry.split && device::has_plain_storage(entry.tensor))
        replicas.push_back({entry.name(), entry.tensor});
    }
  }
  require_equal(replicas, mesh.tensor(), mesh.world(),
                "differs between tensor-parallel ranks; build the model in the engine's factory, "
                "or register it as split");
}

}  // namespace deepshard::zero
