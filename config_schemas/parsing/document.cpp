#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/suggestions.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

namespace deepshard::config {
namespace {

namespace fs = std::filesystem;

std::string hint_for_missing(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  if (file.string().find('{') != std::string::npos)
    return "; this must be a file's path, or - for standard input";
  std::error_code unreadable;
  int looked_at = 0;
  for (const auto& entry :
       fs::directory_iterator(file.has_parent_path() ? file.parent_path() : ".", unreadable)) {
    const std::string other = lower_case(entry.path().filename().string());
    const bool alike =
        name.size() > 5 && (other.starts_with(name + ".") || edit_distance(name, other) <= 2);
    if (alike && entry.path().filename() != file.filename())
      return fmt::format("; did you mean {}?",
                         (file.parent_path() / entry.path().filename()).string());
    if (++looked_at == 1000) break;
  }
  return "";
}

size_t characters_in(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](unsigned char byte) { return byte >> 6U != 2; });
}

}  // namespace

Finding Document::locate(Finding finding, const Span& span) const {
  constexpr size_t kReach = 60;  // a minified file is one long line
  if (span.line == 0) return finding;
  const std::string_view all = text;
  std::string_view before =
      all.substr(span.offset - std::min(span.offset, kReach), std::min(span.offset, kReach));
  before.remove_prefix(before.find_last_of("\r\n") + 1);
  if (before.starts_with("\xEF\xBB\xBF")) before.remove_prefix(3);
  std::string_view rest = all.substr(span.offset, 2 * kReach);
  rest = rest.substr(0, rest.find_first_of("\r\n"));
  finding.line = span.line;
  finding.column = span.column;
  finding.excerpt = printable(before) + printable(rest);
  finding.mark_begin = characters_in(printable(before));
  finding.mark_width = characters_in(printable(rest.substr(0, span.length)));
  return finding;
}

std::string read_text(const fs::path& file) {
  std::ifstream opened;
  if (file != "-") opened.open(file, std::ios::binary);
  std::istream& stream = file == "-" ? std::cin : opened;
  std::string text;
  std::array<char, 65536> block{};
  while (stream && text.size() <= kMaxBytes) {
    stream.read(block.data(), block.size());
    text.append(block.data(), static_cast<size_t>(stream.gcount()));
  }
  if (stream || stream.eof()) return text;
  const int cause = errno;
  const std::string hint = cause == ENOENT   ? hint_for_missing(file)
                           : cause == EISDIR ? "; name the file inside it"
                                             : "";
  fail("cannot read {}: {}{}", printable(file.string().substr(0, 200)),
       std::generic_category().message(cause), printable(hint));
}

Json read_object(const std::filesystem::path& file) {
  Document document = parse_document(read_text(file));
  if (!document.faults.empty()) {
    const Finding& fault = document.faults.front();
    fail("{}{}: {}{}{}", file.string(), fault.line > 0 ? fmt::format(":{}", fault.line) : "",
         fault.key, fault.key.empty() ? "" : " ", fault.message);
  }
  return std::move(document.root);
}

void apply_override(Document& document, std::string_view assignment) {
  const size_t equals = assignment.find('=');
  const std::string key(assignment.substr(0, equals));
  const auto refuse = [&](std::string_view why) {
    document.complete = false;
    document.faults.push_back(
        {Finding::Severity::error, Finding::Kind::syntax, "", 0,
         fmt::format("the override '{}' {}", printable(assignment.substr(0, 100)), why)});
  };
  if (equals == std::string_view::npos || ("." + key + ".").find("..") != std::string::npos ||
      std::cmp_greater_equal(std::ranges::count(key, '.'), kMaxDepth)) {
    return refuse("must have the form dotted.key=JSON");
  }
  for (size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    const Json& block = lookup(document.root, key.substr(0, dot));
    if (!block.is_null() && !block.is_object()) {
      return refuse(fmt::format("needs {} to be a block, not {}", key.substr(0, dot), show(block)));
    }
  }
  const std::string_view text = assignment.substr(equals + 1);
  Document value = parse_document(fmt::format("{{\"value\": {}}}", text));
  const bool is_json = value.faults.empty() && value.root.size() == 1 &&
                       (value.plain_json || text.find_first_of("{[") == 0);
  if (!is_json && text.find_first_of("{[\"") == 0) return refuse("has a value that is not JSON");
  store(document.root, key, is_json ? std::move(value.root["value"]) : Json(text));
  std::erase_if(document.places, [&](const auto& entry) {
    return entry.first == key || entry.first.starts_with(key + ".");
  });
}

const Json& lookup(const Json& root, std::string_view dotted) {
  static const Json absent;
  const size_t dot = dotted.find('.');
  const auto member = root.find(std::string(dotted.substr(0, dot)));
  if (member == root.end()) return absent;
  return dot == std::string_view::npos ? *member : lookup(*member, dotted.substr(dot + 1));
}

void store(Json& root, std::string_view dotted, Json value) {
  if (!root.is_object()) root = Json::object();
  const size_t dot = dotted.find('.');
  Json& member = root[std::string(dotted.substr(0, dot))];
  if (dot == std::string_view::npos) {
    member = std::move(value);
  } else {
    store(member, dotted.substr(dot + 1), std::move(value));
  }
}

std::string show(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= 60 ? text : text.substr(0, 57) + "...";
}

}  // namespace deepshard::config
