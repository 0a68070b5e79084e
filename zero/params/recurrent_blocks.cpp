#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/params/recurrent_blocks.h>

#include <algorithm>
#include <array>
#include <unordered_map>

namespace deepshard::zero {
namespace {

bool is_recurrent_weight(const NamedTensor& param) {
  constexpr std::array kNames{"weight_ih_l", "weight_hh_l", "weight_hr_l", "bias_ih_l",
                              "bias_hh_l"};
  const std::string_view name = std::string_view(param.name()).substr(param.name().rfind('.') + 1);
  return !param.tensor.is_cpu() && param.tensor.is_contiguous() && !param.placement.is_sharded() &&
         param.placement.tied_group == nullptr &&
         std::ranges::any_of(kNames, [&](const char* start) { return name.starts_with(start); });
}

}  // namespace

std::vector<RecurrentBlock> find_recurrent_blocks(const std::vector<NamedTensor>& params) {
  std::vector<RecurrentBlock> blocks;
  std::unordered_map<torch_ext::StorageId, size_t> by_storage;
  for (size_t i = 0; i < params.size(); ++i) {
    const at::Tensor& tensor = params[i].tensor;
    if (!is_recurrent_weight(params[i])) continue;
    const auto [place, added] =
        by_storage.try_emplace(torch_ext::storage_id(tensor), blocks.size());
    if (added)
      blocks.push_back({{}, static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())});
    blocks[place->second].members.push_back(
        {i, {tensor.storage_offset(), tensor.storage_offset() + tensor.numel()}});
  }
  for (RecurrentBlock& block : blocks)
    std::ranges::sort(block.members, {}, [](const Member& member) { return member.range.begin; });
  std::erase_if(blocks, [&](const RecurrentBlock& block) {
    const NamedTensor& first = params[block.members.front().item];
    const auto differs = [&](const Member& member) {
      const NamedTensor& other = params[member.item];
      return other.type != first.type || other.tensor.dtype() != first.tensor.dtype() ||
             other.tensor.requires_grad() != first.tensor.requires_grad();
    };
    return block.members.size() == 1 || block.members.front().range.begin != 0 ||
           std::ranges::any_of(block.members, differs);
  });
  return blocks;
}

}  // namespace deepshard::zero
