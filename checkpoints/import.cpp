#include <c10/util/accumulate.h>
#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/import.h>
#include <deepshard/storage/durable.h>
#include <deepshard/storage/safetensors_writer.h>

#include <numeric>
#include <random>

namespace deepshard::checkpoints {
namespace {

constexpr std::string_view kImported = R"({"imported":true})";

}  // namespace

Path import_tensors(const Path& folder, Manifest manifest,
                    const std::vector<ImportedTensor>& tensors, const ClientState& state) {
  std::vector<storage::LazyTensor> pieces;
  for (const ImportedTensor& tensor : tensors) {
    TensorRecord& record = manifest.tensors.emplace_back(tensor.record);
    record.order.resize(record.shape.size());
    std::iota(record.order.begin(), record.order.end(), 0);
    std::vector<std::string> kinds = record.moments;
    kinds.emplace_back("value");
    for (const std::string& kind : kinds) {
      pieces.push_back({piece_name(kind, 0, 0, record.name()),
                        tensor.type,
                        {c10::multiply_integers(record.shape)},
                        [&tensor, kind] { return tensor.read(kind).to(tensor.type).reshape(-1); }});
    }
  }
  const auto add_whole = [&](const std::string& name, const at::Tensor& values) {
    pieces.push_back(
        {name, values.scalar_type(), values.sizes().vec(), [values] { return values; }});
  };
  add_whole("rank/text", bytes_of(state.text));
  for (const auto& [name, values] : state.tensors) add_whole("rank/tensor/" + name, values);

  std::random_device random;
  manifest.counters.run = fmt::format("{:08x}{:08x}", random(), random());
  manifest.metadata = kImported;
  storage::make_folder(folder);
  const Path unfinished = begin(folder, manifest.counters.step);
  try {
    const std::string file = "rank-0.safetensors";
    const storage::WriteResult written =
        storage::write_safetensors(unfinished / file, std::move(pieces));
    manifest.files = {{file, written.bytes, written.checksum}};
    return commit(unfinished, manifest);
  } catch (...) {
    discard(unfinished);
    throw;
  }
}

bool is_imported(const Manifest& manifest) { return manifest.metadata == kImported; }

}  // namespace deepshard::checkpoints
