#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/format_detection.h>
#include <deepshard/data/tokenizer/json.h>

#include <array>
#include <cctype>
#include <filesystem>

namespace deepshard::data {
namespace {

std::string ending_of(const std::string& name) {
  return lower_case(std::filesystem::path(name).extension().string());
}

std::string_view first_line(std::string_view bytes, size_t longest) {
  std::string_view head = without_byte_order_mark(bytes).substr(0, longest);
  head.remove_prefix(std::min(head.size(), head.find_first_not_of(" \t\r\n")));
  return head.substr(0, head.find_first_of("\r\n"));
}

}  // namespace

bool is_compressed(const std::string& name) {
  return std::ranges::count(std::array{".gz", ".bz2", ".xz", ".zst"}, ending_of(name)) > 0;
}

bool is_table(const std::string& name) {
  return std::ranges::count(std::array{".csv", ".tsv", ".parquet", ".arrow"}, ending_of(name)) > 0;
}

bool starts_with_text_record(std::string_view bytes, const std::optional<std::string>& text_field) {
  const std::string_view line = first_line(bytes, size_t{256} << 20);
  if (!line.starts_with('{')) return false;
  config::Json record;
  try {
    record = parse_json(line);
  } catch (const Error&) {
    return false;
  }
  return text_field ? record.contains(*text_field) : record.contains("text") && !has_turns(record);
}

bool has_turns(const config::Json& record) {
  // prepare/records.py knows the same fields.
  constexpr std::array kStructured{"messages",   "conversations", "conversation", "prompt",
                                   "completion", "instruction",   "output",       "response",
                                   "question",   "answer",        "input"};
  for (const auto& [key, value] : record.items()) {
    if (!value.empty() && std::ranges::count(kStructured, lower_case(trimmed(key))) > 0)
      return true;
  }
  return false;
}

void refuse_containers(const std::string& name, std::string_view bytes) {
  using namespace std::string_view_literals;
  constexpr std::array kKinds{
      std::pair{"\x1F\x8B\x08"sv, "gzip data; unpack it"},
      std::pair{"\x28\xB5\x2F\xFD"sv, "zstd data; unpack it"},
      std::pair{"\xFD\x37zXZ\0"sv, "xz data; unpack it"},
      std::pair{"PK\x03\x04"sv, "a zip archive; unpack it"},
      std::pair{"PAR1\x15"sv, "a Parquet table; export its text"},
      std::pair{"ARROW1\0\0"sv, "an Arrow table; export its text"},
      std::pair{"%PDF-1."sv, "a PDF; extract its text"},
      std::pair{"version https://git-lfs"sv, "a Git LFS pointer; fetch the real file"}};
  for (const auto& [magic, kind] : kKinds) {
    if (bytes.starts_with(magic)) fail("the data file {} is {} first", name, kind);
  }
  if (bytes.starts_with("BZh") && bytes.size() > 4 && bytes.substr(4).starts_with("1AY&SY"))
    fail("the data file {} is bzip2 data; unpack it first", name);
  if (bytes.size() >= 512 &&
      (bytes.substr(257, 6) == "ustar\0"sv || bytes.substr(257, 8) == "ustar  \0"sv))
    fail("the data file {} is a tar archive; unpack it first", name);
}

void refuse_records(const std::string& name, std::string_view bytes) {
  const std::string ending = ending_of(name);
  if (is_table(name) && ending != ".parquet") {
    fail(
        "the data file {} is a table ({}), and a model would learn its separators and quotes; "
        "deepshard prepare reads tables, for a model with a tokenizer. --data-format text "
        "trains on it as it is",
        name, ending);
  }
  if (ending == ".safetensors")
    fail("the data file {} holds tensors; save its tokens as a .npy file", name);
  const std::string_view line = first_line(bytes, size_t{1} << 20);
  if (line.starts_with("{\"") && config::Json::accept(line))
    fail(
        "the data file {} looks like JSON Lines; pass --data-format jsonl, or --data-format text "
        "to train on it as it is",
        name);
}

void refuse_wide_text(const std::string& name, std::string_view bytes) {
  // Binary data may start as UTF-16 would, so without a byte-order mark the start must be ASCII.
  const bool is_marked = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const std::optional<DecodedText> head = decode_text(bytes.substr(0, 256));
  const auto is_text = [](unsigned char c) { return std::isprint(c) != 0 || std::isspace(c) != 0; };
  if (is_marked || (head && head->encoding == "UTF-16" && head->text.size() >= 16 &&
                    std::ranges::all_of(head->text, is_text)))
    fail("the data file {} is UTF-16 or UTF-32 text; convert it to UTF-8 first", name);
}

}  // namespace deepshard::data
