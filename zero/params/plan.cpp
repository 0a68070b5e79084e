#include <deepshard/zero/params/plan.h>
#include <deepshard/zero/params/recurrent_blocks.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

/// What `lay_out` places as one item: a parameter, or a RecurrentBlock.
struct Placed {
  std::vector<Member> members;
  int64_t size;
  bool gathered = false;
};

/// Returns the items in the order of their first parameters.
std::vector<Placed> list_items(const std::vector<NamedTensor>& entries, const ZeroConfig& config,
                               const Mesh& mesh, const PlanOptions& options) {
  const std::vector<RecurrentBlock> blocks = find_recurrent_blocks(entries);
  std::vector<const RecurrentBlock*> block_of(entries.size());
  for (const RecurrentBlock& block : blocks) {
    for (const Member& member : block.members) block_of[member.item] = &block;
  }
  const int64_t all_room = config.model_persistence_threshold.value_or(INT64_MAX);
  int64_t room_to_persist = all_room;
  std::vector<Placed> items;
  for (size_t i = 0; i < entries.size(); ++i) {
    const int64_t size = entries[i].tensor.numel();
    // A tied parameter must have the same layout on all its stages.
    const bool tied = entries[i].placement.tied_group != nullptr;
    // Experts that only this rank holds have nothing to gather, unless they are offloaded.
    const bool gathers =
        options.gathers && (entries[i].placement.zero_groups(mesh).all.size() > 1 ||
                            config.offload_param.device != OffloadDevice::none);
    const bool gathered = gathers && block_of[i] == nullptr &&
                          size > std::min(config.param_persistence_threshold,
                                          tied ? all_room : std::max<int64_t>(0, room_to_persist));
    if (!gathered) room_to_persist -= size;
    // Frozen parameters that are not gathered stay in their own memory. Muon's matrices cannot
    // share a bucket with their biases.
    if (block_of[i] == nullptr || !entries[i].tensor.requires_grad() ||
        std::ranges::any_of(block_of[i]->members,
                            [&](const Member& member) { return entries[member.item].uses_muon; })) {
      items.push_back({{{i, {0, size}}}, size, gathered});
    } else if (block_of[i]->members.front().item == i) {
      items.push_back({block_of[i]->members, block_of[i]->size});
    }
  }
  return items;
}

}  // namespace

BucketPlan plan_buckets(const std::vector<NamedTensor>& entries, const ZeroConfig& config,
                        const Mesh& mesh, const PlanOptions& options) {
  const std::vector<Placed> placed = list_items(entries, config, mesh, options);
  using Traits = std::tuple<at::ScalarType, at::ScalarType, std::optional<MeshAxis>, bool>;
  std::map<Traits, int> kinds;
  std::vector<Item> items;
  for (const Placed& item : placed) {
    const NamedTensor& entry = entries[item.members.front().item];
    const Traits traits{entry.tensor.scalar_type(), entry.type, entry.placement.shard_axis,
                        entry.uses_muon};
    const int kind = kinds.try_emplace(traits, kinds.size()).first->second;
    const bool alone =
        item.gathered || entry.placement.tied_group != nullptr || !entry.tensor.requires_grad();
    items.push_back({item.size, alone ? -1 - static_cast<int>(items.size()) : kind});
  }

  BucketPlan plan;
  for (const NamedTensor& entry : entries)
    plan.params.push_back({.names = entry.names, .shard = entry.shard});
  for (BucketLayout& layout :
       lay_out(items, mesh.data_and_sequence().size(), options.bucket_limit)) {
    const bool gathered = placed[layout.members.front().item].gathered;
    for (const auto& [item, whole] : std::exchange(layout.members, {})) {
      for (const auto& [index, part] : placed[item].members) {
        Param& param = plan.params[index];
        param.bucket = plan.buckets.size();
        param.range = {whole.begin + part.begin, whole.begin + part.end};
        param.storage_end = part.begin == 0 ? whole.end : param.range.end;
        layout.members.push_back({index, param.range});
      }
    }
    const NamedTensor& first = entries[layout.members.front().item];
    const ZeroGroups& ranks = first.placement.zero_groups(mesh);
    const auto& [all, shard, replica] = ranks;
    const Range owned =
        options.shards ? layout.chunk(shard.rank(), shard.size()) : Range{0, layout.size};
    const Range unique = layout.chunk(shard.rank() * replica.size() + replica.rank(), all.size());
    plan.buckets.push_back({std::move(layout), owned, unique,
                            at::device(first.tensor.device()).dtype(first.type), first.placement,
                            gathered, !first.tensor.requires_grad(), ranks, first.uses_muon});
    // One collective cannot cover two groups, so a layer's experts count as a layer of their own.
    if (gathered && !first.tensor.is_cpu())
      plan.buckets.back().layer = std::string(layer_of(first.name())) +
                                  (first.placement.is_expert_parallel() ? " experts" : "");
  }
  return plan;
}

}  // namespace deepshard::zero
