#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/storage/mapped_file.h>
#include <deepshard/storage/safetensors.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

namespace deepshard::storage {
namespace {

using config::Json;
using config::show;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kMostDimensions = 16;

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  uint64_t begin;
  uint64_t end;
};

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 10> kStoredTypes{
    {{"F64", at::kDouble},
     {"F32", at::kFloat},
     {"F16", at::kHalf},
     {"BF16", at::kBFloat16},
     {"I64", at::kLong},
     {"I32", at::kInt},
     {"I16", at::kShort},
     {"I8", at::kChar},
     {"U8", at::kByte},
     {"BOOL", at::kBool}}};

at::ScalarType parse_type(const std::string& name, const Json& type) {
  for (const auto& [spelling, meaning] : kStoredTypes) {
    if (type.is_string() && type.get_ref<const std::string&>() == spelling) return meaning;
  }
  fail("tensor {} has the unknown type {}", show(name), show(type));
}

bool is_list_of_counts(const Json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const Json& n) {
           return n.is_number_integer() && n.get<int64_t>() >= 0;
         });
}

Entry parse_entry(const std::string& name, const Json& fields) {
  const Json& shape = config::lookup(fields, "shape");
  const Json& offsets = config::lookup(fields, "data_offsets");
  if (!is_list_of_counts(shape) || shape.size() > kMostDimensions || !is_list_of_counts(offsets) ||
      offsets.size() != 2) {
    fail("tensor {} has no valid shape and data_offsets", show(name));
  }
  Entry entry{name, parse_type(name, config::lookup(fields, "dtype")),
              shape.get<std::vector<int64_t>>(), offsets[0].get<uint64_t>(),
              offsets[1].get<uint64_t>()};
  // Sizes of 0 are left out of the product, so that it also bounds an empty tensor's strides.
  auto bytes = static_cast<int64_t>(c10::elementSize(entry.type));
  bool overflow = false;
  for (const int64_t size : entry.shape)
    overflow |= size > 0 && __builtin_mul_overflow(bytes, size, &bytes);
  if (std::ranges::count(entry.shape, 0) > 0) bytes = 0;
  if (overflow || entry.end < entry.begin || std::cmp_not_equal(entry.end - entry.begin, bytes)) {
    fail("tensor {} has shape {}, which does not fit its data_offsets, {}", show(name), show(shape),
         show(offsets));
  }
  return entry;
}

/// Removes the header from `bytes`.
Json take_header(std::string_view& bytes) {
  if (bytes.starts_with("version https://git-lfs")) fail("it is a Git LFS pointer");
  uint64_t length = 0;
  if (bytes.size() < sizeof length) fail("it has only {} bytes", bytes.size());
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  if (length > bytes.size()) fail("its header would be longer than the file");
  config::Document header = config::parse_document(bytes.substr(0, length), /*most_keys=*/SIZE_MAX);
  if (!header.faults.empty()) fail("its header is not valid: {}", header.faults.front().message);
  if (!header.plain_json) fail("its header is not valid: it is not JSON");
  bytes.remove_prefix(length);
  return std::move(header.root);
}

Tensors parse(const std::shared_ptr<MappedFile>& file) {
  std::string_view data = file->bytes();
  const Json header = take_header(data);
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.items()) {
    if (name != "__metadata__") entries.push_back(parse_entry(name, fields));
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) fail("tensor {} overlaps another, or follows a gap", show(entry.name));
    end = entry.end;
  }
  if (end != data.size())
    fail("it has {} bytes of data, but its header describes {}", data.size(), end);

  Tensors tensors;
  for (const Entry& entry : entries) {
    char* const address = const_cast<char*>(data.data()) + entry.begin;
    at::Tensor& tensor = tensors[entry.name];
    if (reinterpret_cast<uintptr_t>(address) % c10::elementSize(entry.type) == 0) {
      tensor = at::from_blob(address, entry.shape, [file](void*) {}, entry.type);
    } else {
      tensor = at::empty(entry.shape, entry.type);
      std::copy_n(address, tensor.nbytes(), static_cast<char*>(tensor.data_ptr()));
    }
  }
  return tensors;
}

}  // namespace

Tensors read_safetensors(const std::filesystem::path& file) {
  const auto mapped = std::make_shared<MappedFile>(file);
  try {
    return parse(mapped);
  } catch (const Error& fault) {
    fail("{} is damaged: {}; download or export it again", file.string(), fault.what());
  }
}

std::string_view stored_type_name(at::ScalarType type) {
  for (const auto& [spelling, meaning] : kStoredTypes) {
    if (meaning == type) return spelling;
  }
  return {};
}

void release_pages(const at::Tensor& mapped) {
  if (mapped.storage().resizable()) return;  // a misaligned tensor, which was copied
  auto* const begin = static_cast<char*>(mapped.data_ptr());
  const size_t lead = reinterpret_cast<uintptr_t>(begin) % getpagesize();
  madvise(begin - lead, lead + mapped.nbytes(), MADV_DONTNEED);
}

Tensors read_sharded_safetensors(const std::filesystem::path& index) {
  const Json listing = config::lookup(config::read_object(index), "weight_map");
  if (!listing.is_object() || listing.empty()) fail("{} has no weight_map", index.string());
  std::set<std::filesystem::path> files;
  for (const Json& file : listing) {
    const std::filesystem::path name = file.is_string() ? file.get<std::string>() : "";
    if (name.empty() || name != name.filename()) {
      fail("{} names {}, which is not a file beside it", index.string(), show(file));
    }
    files.insert(index.parent_path() / name);
  }
  Tensors all;
  for (const auto& file : files) {
    Tensors part = read_safetensors(file);
    all.merge(part);
    if (!part.empty()) fail("{} repeats tensor {}", file.string(), show(part.begin()->first));
  }
  return all;
}

}  // namespace deepshard::storage
