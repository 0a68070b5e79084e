#include <ATen/ops/empty.h>
#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/reader.h>
#include <deepshard/common/fail.h>

#include <sstream>

namespace deepshard::checkpoints {

Reader::Reader(const std::filesystem::path& checkpoint_dir,
               const std::function<std::string(const std::string&)>& rename)
    : name_(checkpoint_dir), manifest_(Manifest::read(checkpoint_dir)) {
  std::map<std::string, std::string> renamed;
  for (TensorRecord& record : manifest_.tensors) {
    if (rename) {
      std::vector<std::string> names(record.names.size());
      std::ranges::transform(record.names, names.begin(), rename);
      std::erase(names, "");
      if (!names.empty()) {
        renamed[record.name()] = names.front();
        record.names = std::move(names);
      }
    }
    for (const std::string& name : record.names) records_[name] = &record;
  }
  for (const FileRecord& file : manifest_.files) {
    storage::Tensors& local = ranks_.emplace_back();
    for (auto& [name, values] : storage::read_safetensors(checkpoint_dir / file.name)) {
      std::istringstream words(name);
      std::string kind;
      std::getline(words, kind, '/');
      int64_t part = 0;
      int64_t begin = 0;
      if (kind == "rank") {
        local[name.substr(kind.size() + 1)] = values;
      } else if ((words >> part).ignore() && (words >> begin).ignore() && values.dim() == 1) {
        const std::string tensor = name.substr(words.tellg());
        pieces_[{renamed.contains(tensor) ? renamed[tensor] : tensor, kind, part}][begin] = values;
      }
    }
  }
}

const TensorRecord* Reader::find(const std::string& name) const {
  const auto found = records_.find(name);
  return found == records_.end() ? nullptr : found->second;
}

at::Tensor Reader::full(const TensorRecord& saved, const std::string& kind) const {
  if (saved.is_opaque()) {
    const Key key{saved.name(), kind, 0};
    const auto& [begin, last] = *pieces(key).rbegin();
    return decode(saved, read_range(key, {0, begin + last.numel()}));
  }
  const std::vector<int64_t> sizes =
      saved.parts > 1 ? saved.split().shard_sizes(saved.parts) : saved.shape;
  std::vector<int64_t> strides(sizes.size());
  int64_t elements = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[saved.order[i]] = elements;
    elements *= sizes[saved.order[i]];
  }
  std::vector<at::Tensor> parts;
  parts.reserve(saved.parts);
  for (int64_t part = 0; part < saved.parts; ++part)
    parts.push_back(
        read_precise({saved.name(), kind, part}, {0, elements}).as_strided(sizes, strides));
  return saved.parts > 1 ? saved.split().join(parts) : parts.front();
}

at::Tensor Reader::read(const TensorRecord& saved, const std::string& kind,
                        const TensorRecord& wanted, int64_t part, Range range) const {
  const auto layout = [](const TensorRecord& t) {
    return std::tie(t.order, t.parts, t.split_dim, t.split_pieces, t.split_sections);
  };
  if (range.size() == 0) return read_precise({saved.name(), kind, 0}, {});
  if (layout(saved) == layout(wanted)) return read_precise({saved.name(), kind, part}, range);
  const at::Tensor all = full(saved, kind);
  return (wanted.parts > 1 ? wanted.split().cut(all, part, wanted.parts) : all)
      .permute(wanted.order)
      .reshape(-1)
      .slice(0, range.begin, range.end);
}

at::ScalarType Reader::type_of(const TensorRecord& saved) const {
  return read_precise({saved.name(), "value", 0}, {}).scalar_type();
}

at::Tensor Reader::of_rank(int64_t rank, const std::string& name) const {
  const auto found = ranks_.at(rank).find(name);
  return found == ranks_[rank].end() ? at::Tensor() : found->second;
}

storage::Tensors Reader::all_of_rank(int64_t rank, const std::string& prefix) const {
  storage::Tensors copies;
  for (const auto& [name, values] : ranks_.at(rank)) {
    if (name.starts_with(prefix)) copies[name.substr(prefix.size())] = values.clone();
  }
  return copies;
}

const Reader::Pieces& Reader::pieces(const Key& key) const {
  const auto found = pieces_.find(key);
  if (found == pieces_.end())
    fail("{} is damaged: it lacks the {} of {}", name_, std::get<1>(key), std::get<0>(key));
  return found->second;
}

at::Tensor Reader::read_range(const Key& key, Range range) const {
  const Pieces& all = pieces(key);
  at::Tensor result = at::empty({range.size()}, all.begin()->second.options());
  int64_t reached = range.begin;
  for (const auto& [begin, values] : all) {
    const int64_t end = std::min(range.end, begin + values.numel());
    if (begin > reached || end <= reached) continue;
    result.slice(0, reached - range.begin, end - range.begin)
        .copy_(values.slice(0, reached - begin, end - begin));
    storage::release_pages(values);
    reached = end;
  }
  if (reached != range.end) fail("{} is damaged: it lacks part of {}", name_, std::get<0>(key));
  return result;
}

/// Reads a range, and takes a parameter's values from its master weights if it has them. Where the
/// application had edited a 16-bit parameter, the edited value replaces its master weight.
at::Tensor Reader::read_precise(const Key& key, Range range) const {
  const auto& [tensor, kind, part] = key;
  at::Tensor values = read_range(key, range);
  if (kind != "value" || !pieces_.contains({tensor, "master", part})) return values;
  const at::Tensor master = read_range({tensor, "master", part}, range);
  return master.where(master.to(values.dtype()).eq(values), values.to(master.dtype()));
}

}  // namespace deepshard::checkpoints
