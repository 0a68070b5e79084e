#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/storage/safetensors_writer.h>

namespace deepshard::storage {
namespace {

// These limits keep a file within what `read_safetensors` accepts.
constexpr size_t kMostTensors = 80'000;
constexpr size_t kLongestName = 1000;
constexpr size_t kMostSizes = 16;

std::string header_for(const std::vector<LazyTensor>& tensors) {
  config::Json header{{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  size_t values = 0;
  for (const LazyTensor& tensor : tensors) {
    if (stored_type_name(tensor.type).empty())
      fail("{} has the type {}, which safetensors lacks", tensor.name, c10::toString(tensor.type));
    if (tensor.name.size() > kLongestName || tensor.shape.size() > kMostSizes) {
      fail("{} cannot be stored: the limits are {} bytes for a name, and {} dimensions",
           config::show(tensor.name), kLongestName, kMostSizes);
    }
    if (header.contains(tensor.name)) fail("two tensors are named {}", tensor.name);
    const size_t end =
        offset + c10::multiply_integers(tensor.shape) * c10::elementSize(tensor.type);
    header[tensor.name] = {{"dtype", stored_type_name(tensor.type)},
                           {"shape", tensor.shape},
                           {"data_offsets", {std::exchange(offset, end), end}}};
    values += 6 + tensor.shape.size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (values > 12 * kMostTensors || text.size() > config::kMaxBytes)
    fail("{} tensors are too many for one file, which holds about {}", tensors.size(),
         kMostTensors);
  return text;
}

}  // namespace

WriteResult write_safetensors(const std::filesystem::path& file, std::vector<LazyTensor> tensors) {
  // The widest types come first, so that all tensors are aligned without gaps.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const LazyTensor& t) { return c10::elementSize(t.type); });
  const std::string header = header_for(tensors);
  const uint64_t length = header.size();
  FileWriter writer(file);
  writer.append({reinterpret_cast<const char*>(&length), sizeof length});
  writer.append(header);
  for (const LazyTensor& tensor : tensors) {
    const at::Tensor values = tensor.make().to(at::kCPU, tensor.type).resolve_neg().contiguous();
    if (values.numel() != c10::multiply_integers(tensor.shape))
      fail("{} has changed its size", tensor.name);
    writer.append({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
    if (tensor.written) tensor.written();
  }
  return writer.finish();
}

}  // namespace deepshard::storage
