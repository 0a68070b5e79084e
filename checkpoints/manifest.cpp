#include <deepshard/checkpoints/manifest.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/storage/mapped_file.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

namespace deepshard::checkpoints {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TensorRecord, names, buffer, shape, order, parts,
                                                split_dim, split_pieces, split_sections, encoded,
                                                pickled, steps, moments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FileRecord, name, bytes, crc32c)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counters, run, step, applied, samples, loss_scale,
                                   scale_patience, scale_clean_steps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, counters, tensor_ranks, optimizer, rates, settings,
                                   files, tensors)

namespace {

constexpr size_t kLargestManifest = size_t{256} << 20;

/// Returns the manifest's first line, whose checksum covers the rest of the file. Every version of
/// the format must start with it.
std::string first_line_for(std::string_view rest) {
  return fmt::format("{{\"deepshard_save\": \"{:08x}\",\n", storage::checksum(rest));
}

bool is_consistent(const TensorRecord& t) {
  std::vector<int64_t> dimensions(t.shape.size());
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return !t.names.empty() && std::ranges::is_permutation(t.order, dimensions) && t.parts >= 1 &&
         t.split_pieces >= 1 &&
         (t.parts == 1 || (t.split_dim >= 0 && t.split_dim < std::ssize(t.shape) &&
                           (t.split_sections.empty() ||
                            c10::sum_integers(t.split_sections) == t.shape[t.split_dim])));
}

bool is_consistent(const Manifest& m) {
  const auto is_plain = [](const FileRecord& file) {
    return file.name.find('/') == std::string::npos;
  };
  return !m.files.empty() && m.tensor_ranks >= 1 && std::ssize(m.files) % m.tensor_ranks == 0 &&
         m.pipeline_stages >= 1 && std::ssize(m.files) / m.tensor_ranks % m.pipeline_stages == 0 &&
         m.sequence_ranks >= 1 && std::ranges::all_of(m.files, is_plain) &&
         std::ranges::all_of(m.tensors, [](const TensorRecord& t) { return is_consistent(t); });
}

}  // namespace

std::string Manifest::text() const {
  nlohmann::json content = *this;
  // A checkpoint has the lowest version that can describe it, so that earlier releases can read it.
  int version = base.empty() ? 1 : 2;
  for (nlohmann::json& tensor : content["tensors"]) {
    if (tensor["parts"] > 1 && !tensor["split_sections"].empty()) {
      version = std::max(version, 2);
    } else {
      tensor.erase("split_sections");
    }
    if (tensor["encoded"] == true) {
      version = 3;
    } else {
      tensor.erase("encoded");
    }
  }
  content["version"] = version;
  if (!base.empty()) content["base"] = base;
  if (best) content["best"] = true;
  if (pipeline_stages > 1) content["pipeline_stages"] = pipeline_stages;
  if (sequence_ranks > 1) content["sequence_ranks"] = sequence_ranks;
  if (expert_ranks > 1) content["expert_ranks"] = expert_ranks;
  if (temporary) content["temporary"] = true;
  if (!metadata.empty()) content["metadata"] = metadata;
  if (counters.lead > 0 || counters.variance + counters.square > 0)
    content["adascale"] = {
        {"lead", counters.lead}, {"variance", counters.variance}, {"square", counters.square}};
  // Each member gets a line, and so does each entry of a list.
  std::string rest;
  for (const auto& [key, value] : content.items()) {
    rest += fmt::format("{} \"{}\": ", rest.empty() ? "" : ",\n", key);
    const bool listed = value.is_array() && !value.empty();
    for (size_t i = 0; listed && i < value.size(); ++i)
      rest += (i == 0 ? "[\n  " : ",\n  ") + value[i].dump();
    rest += listed ? "]" : value.dump();
  }
  rest += "}\n";
  return first_line_for(rest) + rest;
}

Manifest Manifest::read(const std::filesystem::path& checkpoint_dir) {
  const std::string name = checkpoint_dir / kManifestName;
  const storage::MappedFile file(name);
  const std::string_view text = file.bytes();
  if (text.size() > kLargestManifest) fail("{} is larger than the limit of 256 MiB", name);
  if (!text.starts_with(first_line_for(text.substr(text.find('\n') + 1)))) {
    fail("{} is damaged: {}", name,
         text.find("\r\n") != std::string_view::npos
             ? "a copy has changed its line ends; copy it as binary"
             : "it does not match its checksum");
  }
  try {
    const auto content = nlohmann::json::parse(text);
    if (const int64_t version = content.at("version"); version > kFormatVersion)
      fail("{} has format version {}, but this deepshard reads up to {}; use a later one", name,
           version, kFormatVersion);
    auto manifest = content.get<Manifest>();
    manifest.pipeline_stages = content.value("pipeline_stages", int64_t{1});
    manifest.sequence_ranks = content.value("sequence_ranks", int64_t{1});
    manifest.expert_ranks = content.value("expert_ranks", int64_t{1});
    manifest.temporary = content.value("temporary", false);
    manifest.best = content.value("best", false);
    manifest.base = content.value("base", "");
    manifest.metadata = content.value("metadata", "");
    if (const auto found = content.find("adascale"); found != content.end()) {
      found->at("lead").get_to(manifest.counters.lead);
      found->at("variance").get_to(manifest.counters.variance);
      found->at("square").get_to(manifest.counters.square);
    }
    if (!is_consistent(manifest)) fail("{} is damaged: it contradicts itself", name);
    return manifest;
  } catch (const nlohmann::json::exception& fault) {
    fail("{} is damaged: {}", name, fault.what());
  }
}

std::vector<TensorRecord> gather_records(const std::vector<TensorRecord>& local,
                                         const Group& stages) {
  if (stages.size() == 1) return local;
  std::string packed;
  nlohmann::json::to_msgpack(local, packed);
  std::vector<TensorRecord> all;
  std::set<std::string> seen;
  for (const std::string& text : comm::gather_text(stages, packed, "the stages' tensors")) {
    for (TensorRecord& record :
         nlohmann::json::from_msgpack(text).get<std::vector<TensorRecord>>()) {
      if (seen.insert(record.name()).second) all.push_back(std::move(record));
    }
  }
  return all;
}

std::string piece_name(std::string_view kind, int64_t part, int64_t begin,
                       std::string_view tensor) {
  return fmt::format("{}/{}/{}/{}", kind, part, begin, tensor);
}

}  // namespace deepshard::checkpoints
