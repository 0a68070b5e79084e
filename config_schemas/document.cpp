#include <deepshard/config_schemas/document.h>
#include <deepshard/config_schemas/fail.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <set>
#include <sstream>
#include <system_error>

namespace deepshard::config {
namespace {

constexpr size_t kMaxKeyLength = 1024;
constexpr size_t kMaxKeys = 100'000;

Finding syntax_error(std::string key, int64_t line, std::string message) {
  return {Finding::Severity::error, Finding::Kind::syntax, std::move(key), line,
          std::move(message)};
}

/// A first pass, which builds nothing: notes lines, and finds faults that a JSON value cannot show.
class Survey final : public nlohmann::json_sax<Json> {
 public:
  Survey(std::string_view text, Document& document)
      : text_(text), stream_(std::string(text)), document_(document) {}

  void run() { Json::sax_parse(stream_, this, Json::input_format_t::json, true, true); }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    Level& level = levels_.back();
    path_ = level.path.empty() ? name : level.path + "." + name;
    if (path_.size() > kMaxKeyLength || ++keys_ > kMaxKeys) {
      return refuse(fmt::format("the limits are {} keys, of {} bytes each with their blocks' names",
                                kMaxKeys, kMaxKeyLength));
    }
    if (!level.names.insert(name).second) {
      document_.faults.push_back(syntax_error(
          path_, line(),
          fmt::format("is given twice (also on line {}); remove one", document_.lines[path_])));
    }
    document_.lines[path_] = line();
    return true;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception& error) override {
    std::string_view reason = error.what();
    for (const std::string_view prefix_end : {"] ", " - "}) {
      if (const size_t at = reason.find(prefix_end); at != std::string_view::npos) {
        reason.remove_prefix(at + prefix_end.size());
      }
    }
    const auto stop = std::min(position, text_.size() + 1) - 1;
    const size_t before = text_.substr(0, stop).find_last_not_of(" \t\r\n");
    const bool trailing_comma = stop < text_.size() && before != std::string_view::npos &&
                                text_[before] == ',' && (text_[stop] == '}' || text_[stop] == ']');
    document_.faults.push_back(
        trailing_comma
            ? syntax_error("", line_at(before), "a comma follows the last member; remove it")
            : syntax_error("", line_at(stop),
                           fmt::format("not JSON: {:.200}. Keys and text need double quotes, true "
                                       "and false are lower case, and commas separate members",
                                       reason)));
    return false;
  }

 private:
  struct Level {
    std::string path;
    std::set<std::string> names;
  };

  bool enter() {
    levels_.push_back({path_, {}});
    return levels_.size() <= kMaxDepth ||
           refuse(fmt::format("blocks nest deeper than the limit of {} levels", kMaxDepth));
  }

  bool leave() {
    path_ = std::move(levels_.back().path);
    levels_.pop_back();
    return true;
  }

  bool refuse(std::string message) {
    document_.faults.push_back(syntax_error("", line(), std::move(message)));
    return false;
  }

  int64_t line() {
    return line_at(
        static_cast<size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)));
  }

  int64_t line_at(size_t position) {
    for (; counted_ < std::min(position, text_.size()); ++counted_) {
      if (text_[counted_] == '\n') ++line_;
    }
    return line_;
  }

  std::string_view text_;
  std::istringstream stream_;
  Document& document_;
  std::vector<Level> levels_;
  std::string path_;
  size_t keys_ = 0;
  size_t counted_ = 0;
  int64_t line_ = 1;
};

std::string_view fault_of_whole(std::string_view text) {
  if (text.size() > kMaxBytes) return "the file is larger than the limit of 16 MiB";
  if (text.find('\0') != std::string_view::npos) {
    return "the file holds zero bytes, so it is UTF-16 or not text; save it as UTF-8";
  }
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return "the file is empty";
  return {};
}

}  // namespace

std::string read_text(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  std::array<char, 65536> block{};
  while (stream && text.size() <= kMaxBytes) {
    stream.read(block.data(), block.size());
    text.append(block.data(), static_cast<size_t>(stream.gcount()));
  }
  if (!stream && !stream.eof()) {
    fail("cannot read {:.200}: {}", file.string(), std::generic_category().message(errno));
  }
  return text;
}

Document parse_document(std::string_view text) {
  Document document;
  if (const std::string_view fault = fault_of_whole(text); !fault.empty()) {
    document.faults.push_back(syntax_error("", 0, std::string(fault)));
    return document;
  }
  Survey(text, document).run();
  if (!document.faults.empty()) return document;
  Json root = Json::parse(text, nullptr, true, true);
  if (root.is_object()) {
    document.root = std::move(root);
  } else {
    document.faults.push_back(syntax_error("", 1, "the file must hold one JSON object, {...}"));
  }
  return document;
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
    document.faults.push_back(
        syntax_error("", 0, fmt::format("the override '{:.100}' {}", assignment, why)));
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
  const bool is_json = value.faults.empty() && value.root.size() == 1;
  if (!is_json && text.find_first_of("{[\"") == 0) return refuse("has a value that is not JSON");
  store(document.root, key, is_json ? std::move(value.root["value"]) : Json(text));
  std::erase_if(document.lines, [&](const auto& entry) {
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
