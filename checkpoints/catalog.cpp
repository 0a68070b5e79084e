#include <ATen/ops/empty.h>
#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/tensor_codec.h>
#include <deepshard/common/fail.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <torch/serialize.h>

#include <numeric>

namespace deepshard::checkpoints {

std::vector<Entry> catalog(const TrainingState& state) {
  const zero::FlatParams& flat = state.params;
  std::unordered_map<const void*, size_t> in_buckets;
  for (size_t i = 0; i < flat.params().size(); ++i) {
    if (flat.params()[i].place.defined()) in_buckets[torch_ext::tensor_id(flat.tensors()[i])] = i;
  }
  const zero::ParamList param_list =
      zero::list_tensors(state.model, state.config.precision, flat.mesh());
  const std::set<std::string> unsaved = state.model.non_persistent_buffers();
  std::vector<Entry> entries;
  for (const auto* list : {&param_list.params, &param_list.buffers}) {
    for (const auto& [names, tensor, type, placement, full, uses_muon] : *list) {
      if (std::ranges::all_of(names,
                              [&](const std::string& name) { return unsaved.contains(name); }))
        continue;
      const bool split = placement.is_sharded();
      const Group group = placement.shard_group(flat.mesh());
      Entry& entry = entries.emplace_back(Entry{{}, tensor, std::nullopt, group.rank(), placement});
      TensorRecord& record = entry.record;
      record.names = names;
      record.buffer = list == &param_list.buffers;
      record.shape = split ? full.sizes : tensor.sizes().vec();
      record.order.resize(tensor.dim());
      std::iota(record.order.begin(), record.order.end(), 0);
      record.parts = group.size();
      record.split_dim = full.split.dim;
      record.split_pieces = full.split.pieces;
      record.split_sections = full.split.sections;
      record.encoded = !torch_ext::has_plain_storage(tensor) ||
                       storage::stored_type_name(tensor.scalar_type()).empty();
      if (record.encoded && split)
        fail("{} cannot be saved: it is split, and not dense and real", record.name());
      if (const auto found = in_buckets.extract(torch_ext::tensor_id(tensor))) {
        entry.param = found.mapped();
        const at::Tensor& place = flat.params()[found.mapped()].place;
        std::ranges::stable_sort(record.order, std::greater(),
                                 [&](int64_t dim) { return place.stride(dim); });
      }
      entry.frozen = !record.buffer && !tensor.requires_grad() &&
                     (!entry.param || flat.buckets()[flat.params()[*entry.param].bucket].frozen);
    }
  }
  if (!in_buckets.empty())
    fail("parameter {} is no longer part of the model",
         flat.params()[in_buckets.begin()->second].name());
  return entries;
}

at::Tensor encode(const Entry& entry) {
  if (!entry.record.encoded) return entry.tensor.detach().contiguous().view(-1);
  return bytes_of(encode_tensor(entry.tensor));
}

at::Tensor decode(const TensorRecord& saved, const at::Tensor& bytes) {
  const std::string text = text_of(bytes);
  if (!saved.pickled) return decode_tensor(text);
  return torch::pickle_load(std::vector<char>(text.begin(), text.end())).toTensor();
}

at::Tensor bytes_of(std::string_view text) {
  at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
  return bytes;
}

std::string text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

}  // namespace deepshard::checkpoints
