#include <c10/util/ScopeExit.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/encoder.h>
#include <deepshard/data/format_detection.h>
#include <deepshard/data/token_file.h>
#include <deepshard/data/tokenizer/json.h>
#include <deepshard/storage/durable.h>

#include <fstream>

namespace deepshard::data {
namespace {

void encode_text(std::string_view content, c10::function_ref<std::string()> place,
                 const Encoding& how, Tokenizer::Sink sink) {
  try {
    if (how.tokenizer != nullptr) return how.tokenizer->encode(content, sink);
  } catch (const UnknownByte& fault) {
    fail("{}: {}; remove such characters, or pass --drop-unknown-bytes to leave them out", place(),
         fault.what());
  }
  for (const char byte : content) sink(std::array<Token, 1>{static_cast<unsigned char>(byte)});
}

std::string text_of_line(std::string_view line, const std::string& field, bool refuses_turns) {
  constexpr size_t kLongestLine = size_t{256} << 20;
  if (line.size() > kLongestLine) fail("it is longer than 256 MiB");
  config::Json object = parse_json(line);
  if (!object.is_object()) fail("it is not an object");
  if (!object.contains(field)) {
    fail("it has no {}{}; name the field with --text-field", config::show(field),
         object.empty() ? "" : ", but has " + config::show(object.begin().key()));
  }
  if (refuses_turns && has_turns(object))
    fail(
        "it has a conversation or a prompt beside its text; pass --packing to train on that, or "
        "--text-field text");
  if (!object[field].is_string())
    fail("its {} is {}, not text", config::show(field), config::show(object[field]));
  return std::move(object[field].get_ref<std::string&>());
}

void encode_lines(const std::string& file, std::string_view rest, const std::string& field,
                  const Encoding& how, Tokenizer::Sink sink) {
  bool has_text = false;
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line(
        rest.begin(), std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; }));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest.size()));
    if (trimmed(line).empty()) continue;
    std::string content;
    try {
      content = text_of_line(line, field, how.refuses_turns);
    } catch (const Error& fault) {
      fail(
          "{}:{}: {}. JSON Lines has one object on each line; --data-format text trains on the "
          "file as it is",
          file, number, fault.what());
    }
    has_text = has_text || content.find_first_not_of(" \t\r\n") != std::string::npos;
    encode_text(content, [&] { return fmt::format("{}:{}", file, number); }, how, sink);
    if (how.separator) sink({&*how.separator, 1});
  }
  if (!has_text)
    fail(
        "{}: the field {} is empty in every line; name the one that holds the text with "
        "--text-field",
        file, config::show(field));
}

}  // namespace

int64_t encode_file(const std::string& file, const Encoding& how,
                    const std::filesystem::path& output) {
  std::ignore = TokenFile::of_bytes(file);  // which refuses archives
  const storage::MappedFile source(file);
  const std::string_view content = without_byte_order_mark(source.bytes());

  const std::filesystem::path unfinished = output.string() + ".partial";
  const auto tidy = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove(unfinished, ignored);
  });
  std::ofstream out(unfinished, std::ios::binary);
  const auto require_written = [&] {
    if (!out)
      fail("cannot write {}: {}", unfinished.string(), std::generic_category().message(errno));
  };
  int64_t count = 0;
  const auto write_header = [&] {
    if (output.extension() == ".npy") out.seekp(0) << TokenFile::npy_header(how.width, count);
  };
  const auto write = [&](std::span<const Token> tokens) {
    for (const Token token : tokens) out.write(reinterpret_cast<const char*>(&token), how.width);
    count += std::ssize(tokens);
    require_written();
  };
  write_header();
  require_written();
  if (how.text_field) {
    encode_lines(file, content, *how.text_field, how, write);
  } else if (const size_t valid = valid_utf8_length(content);
             how.tokenizer != nullptr && valid < content.size()) {
    fail("the data file {} is not UTF-8 at offset {}; convert it first", file,
         valid + source.bytes().size() - content.size());
  } else {
    encode_text(content, [&] { return file; }, how, write);
  }
  write_header();
  out.close();
  require_written();
  storage::publish(unfinished, output);
  return count;
}

}  // namespace deepshard::data
