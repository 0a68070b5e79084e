#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/format_detection.h>
#include <deepshard/data/token_file.h>
#include <deepshard/storage/checksum.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <sstream>
#include <system_error>

namespace deepshard::data {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kNpyMagic = "\x93NUMPY";

uint64_t number_at(std::string_view bytes, size_t offset, size_t width) {
  uint64_t value = 0;
  if (offset + width <= bytes.size()) std::memcpy(&value, &bytes[offset], width);
  return value;
}

/// Returns the text after a key in a .npy header, which is a Python dict.
std::string_view npy_field(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return header.substr(std::min(header.find_first_not_of(": ", colon), header.size()));
}

}  // namespace

TokenFile::TokenFile(const std::string& file)
    : name_(file), file_(std::make_shared<storage::MappedFile>(file)), data_(file_->bytes()) {
  if (data_.empty()) fail("the data file {} is empty", file);
  std::FILE* stream = std::fopen(file.c_str(), "rbe");
  if (stream == nullptr) fail("cannot read {}: {}", file, std::generic_category().message(errno));
  stream_.reset(stream, [](std::FILE* open) { std::fclose(open); });
}

std::string TokenFile::copy(size_t offset, size_t size) const {
  std::string bytes(std::min(size, data_.size() - offset), '\0');
  const size_t start = offset + header();
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(fileno(stream_.get()), &bytes[done], bytes.size() - done,
                                static_cast<off_t>(start + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0)
      fail("cannot read the data file {}: {}", name_,
           count == 0 ? "it has been shortened" : std::generic_category().message(errno));
    done += count;
  }
  return bytes;
}

TokenFile TokenFile::of_bytes(const std::string& file) {
  TokenFile tokens(file);
  refuse_containers(file, tokens.data_);
  refuse_wide_text(file, tokens.data_);
  if (tokens.data_.starts_with(kNpyMagic))
    fail("the data file {} is a NumPy array; pass --data-format npy", file);
  return tokens;
}

TokenFile TokenFile::of_bin(const std::string& file, int width, int64_t vocabulary) {
  TokenFile tokens(file);
  std::string_view& data = tokens.data_;
  if (data.starts_with(kNpyMagic)) return of_npy(file);
  if (width == 0) refuse_containers(file, data);  // ids could spell a magic number
  // llm.c's files start with 256 ints: a magic number, a version and the count.
  constexpr size_t kHeader = 1024;
  const uint64_t magic = number_at(data, 0, 4);
  if ((magic == 20240520 || magic == 20240801) && data.size() >= kHeader) {
    tokens.width_ = magic == 20240520 ? 2 : 4;
    const uint64_t count = number_at(data, 8, 4);
    data.remove_prefix(kHeader);
    if (count * tokens.width_ != data.size())
      fail("the data file {} is damaged: its header counts {} tokens, but it has {}", file, count,
           tokens.size());
    return tokens;
  }
  tokens.width_ = width != 0 ? width : width_for(vocabulary);
  if (data.size() % tokens.width_ != 0)
    fail(
        "the data file {} does not consist of {}-byte tokens; pass --token-type, or --data-format "
        "text",
        file, tokens.width_);
  if (width != 0) return tokens;
  // Either mistake would give ids that are all in the vocabulary.
  const std::string_view head = data.substr(0, 4096);
  bool wider = head.size() >= 64;
  for (size_t at = tokens.width_; wider && at < head.size();
       at += 2 * static_cast<size_t>(tokens.width_))
    wider = number_at(head, at, tokens.width_) == 0;
  const bool is_text = head.size() >= 64 && std::ranges::all_of(head, [](unsigned char c) {
                         return std::isprint(c) != 0 || std::isspace(c) != 0;
                       });
  if (wider || is_text) {
    fail("the data file {} looks like {}, not like uint{} tokens; pass {}", file,
         wider ? "wider integers" : "text", 8 * tokens.width_,
         wider ? "--token-type" : "--data-format text, or --token-type");
  }
  return tokens;
}

TokenFile TokenFile::of_npy(const std::string& file) {
  TokenFile tokens(file);
  std::string_view& data = tokens.data_;
  refuse_containers(file, data);
  const size_t start = number_at(data, 6, 1) == 1 ? 10 : 12;
  const size_t length = number_at(data, 8, start - 8);
  if (!data.starts_with(kNpyMagic) || start + length > data.size())
    fail("the data file {} is not a NumPy array; save it with numpy.save", file);
  const std::string_view header = data.substr(start, length);
  data.remove_prefix(start + length);

  const std::string_view type = npy_field(header, "descr").substr(0, 5);
  if (type.size() < 5 || (type[1] != '<' && type[1] != '|') || (type[2] != 'u' && type[2] != 'i') ||
      std::string_view("1248").find(type[3]) == std::string_view::npos || type[4] != type[0]) {
    fail("the data file {} holds {}, but token ids must be little-endian integers", file,
         printable(std::string(type)));
  }
  tokens.signed_ = type[2] == 'i';
  tokens.width_ = type[3] - '0';
  if (!npy_field(header, "fortran_order").starts_with("False"))
    fail("the data file {} is stored by columns; save numpy.ascontiguousarray of it", file);
  const std::string_view shape = npy_field(header, "shape");
  std::istringstream sizes(std::string(shape.substr(0, shape.find(')'))));
  double count = 1;
  char separator = 0;
  for (double size = 0; sizes >> separator >> size;) count *= size;
  if (count * tokens.width_ != static_cast<double>(data.size()))
    fail("the data file {} is damaged: its header counts {} tokens, but it has {}", file, count,
         tokens.size());
  return tokens;
}

std::string TokenFile::npy_header(int width, int64_t count) {
  const std::string dictionary =
      fmt::format("{{'descr': '<u{}', 'fortran_order': False, 'shape': ({},), }}", width, count);
  constexpr char kLength = 118;  // after which the data is aligned
  return std::string(kNpyMagic) + std::string{1, 0, kLength, 0} +
         fmt::format("{:<{}}\n", dictionary, kLength - 1);
}

void TokenFile::read(int64_t first, std::span<int64_t> tokens) const {
  const int unused = 64 - 8 * width_;
  const std::string bytes = copy(first * width_, tokens.size() * width_);
  for (size_t at = 0; int64_t& token : tokens) {
    token = static_cast<int64_t>(number_at(bytes, at++ * width_, width_));
    if (signed_) token = token << unused >> unused;
  }
}

std::string TokenFile::fingerprint() const {
  constexpr size_t kBlock = size_t{64} << 10;
  constexpr size_t kMostBlocks = 256;
  uint32_t sum = width_ - 1;
  for (size_t at = 0; at < data_.size(); at += std::max(kBlock, data_.size() / kMostBlocks))
    sum = storage::checksum(copy(at, kBlock), sum);
  return fmt::format("{}-{:08x}", data_.size(), sum);
}

}  // namespace deepshard::data
