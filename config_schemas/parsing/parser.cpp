// The grammar is JSON's, widened to what DeepSpeed's Hjson and Python's literals allow wherever
// that has only one reading.
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/parsing/scanner.h>
#include <deepshard/config_schemas/suggestions.h>
#include <fmt/format.h>

#include <charconv>

namespace deepshard::config {
namespace {

constexpr size_t kMaxKeyLength = 1024;

constexpr size_t kMaxValues = 1'000'000;

/// Parses a number, including forms such as .5, 1., +1 and 1_000. Returns null for other words.
Json number_in(std::string_view word) {
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  if (word.size() > 400 || word.find_first_not_of("0123456789+-._eE") != std::string_view::npos ||
      word.starts_with('_') || word.ends_with('_'))
    return {};
  std::string digits(word);
  std::erase(digits, '_');
  const char* const end = digits.data() + digits.size();
  const auto fits = [&](auto& number) {
    const auto [stop, fault] = std::from_chars(digits.data(), end, number);
    return stop == end && fault == std::errc();
  };
  if (int64_t integral = 0; fits(integral)) return integral;
  if (double real = 0; fits(real)) return real;
  return {};
}

class Parser {
 public:
  Parser(Document& document, size_t most_keys)
      : document_(document), in_(document), most_keys_(most_keys) {}

  void run() {
    in_.skip();
    const Span start = in_.here();
    if (in_.at_end()) in_.stop({}, "the file is empty, or holds only comments");
    if (in_.sees("[")) in_.stop(start, "the file must hold one object, {...}, not a list");
    if (in_.sees("<"))
      in_.stop(start, "this is a web page or XML, not JSON; download the raw file");
    if (in_.sees("```"))
      in_.stop(start, "this is a Markdown fence; remove it, and the one at the end");
    const bool braced = in_.take("{");
    document_.plain_json = document_.plain_json && braced;
    document_.root = object("", braced ? "}" : "", start, 1);
    in_.skip();
    if (!in_.at_end())
      in_.stop(in_.here(),
               "this follows the closing brace; remove it, or a brace that comes too early");
  }

 private:
  /// Calls `item` for each item up to `close`, or up to the end of the text if `close` is empty.
  void items(std::string_view close, const Span& open, size_t depth,
             const std::function<void()>& item) {
    if (depth > kMaxDepth)
      in_.stop(open, fmt::format("blocks nest deeper than the limit of {} levels", kMaxDepth));
    const auto ends = [&] { return close.empty() ? in_.at_end() : in_.take(close); };
    in_.skip();
    for (bool more = !ends(); more;) {
      if (in_.at_end())
        in_.stop(open,
                 fmt::format("this is never closed, so the file may be cut short; add {}", close));
      if (in_.sees(",")) in_.stop(in_.here(), "there is nothing before this comma; remove it");
      if (in_.sees("}") || in_.sees("]"))
        in_.stop(in_.here(), "this closes nothing that is open; remove it, or add what is missing");
      item();
      const bool new_line = in_.skip();
      const bool comma = in_.take(",");
      in_.skip();
      const Span next = in_.here();
      more = !ends();
      if (comma != more) document_.plain_json = false;
      if (more && !comma && !new_line && !in_.at_end())
        in_.stop(next, "a comma is missing before this");
    }
  }

  Json object(const std::string& prefix, std::string_view close, const Span& open, size_t depth) {
    Json members = Json::object();
    items(close, open, depth, [&] {
      Place place{in_.here(), {}};
      const std::string name = key();
      place.name = in_.since(place.name);
      const std::string path = prefix + name;
      if (path.size() > kMaxKeyLength || ++keys_ > most_keys_) {
        in_.stop(place.name,
                 fmt::format("the limits are {} keys, of {} bytes each with their blocks' names",
                             most_keys_, kMaxKeyLength));
      }
      in_.skip();
      if (!in_.take(":")) refuse_without_colon(name, place.name);
      const bool on_next_line = in_.skip();
      place.value = in_.here();
      Json member = value(path, depth, on_next_line);
      place.value = in_.since(place.value);
      // Keys that start with _ are comments. They are often repeated, and nothing reads them.
      if (members.contains(name)) {
        const std::string message = fmt::format("is given twice (also on line {}); remove one",
                                                document_.places[path].name.line);
        name.starts_with('_')
            ? in_.note_incompatibility(place.name, path,
                                       "DeepSpeed would refuse this, which " + message)
            : in_.report(place.name, path, message);
      }
      members[name] = std::move(member);
      document_.places[path] = place;
    });
    return members;
  }

  std::string key() {
    if (in_.sees_quote()) return in_.quoted(false);
    document_.plain_json = false;
    const Span start = in_.here();
    const std::string_view name = in_.bare(":,=[]} \t\"'");
    if (name.empty() || printable(name) != name) in_.stop(start, "a key is expected here");
    if (name.starts_with('{') || name.starts_with('$')) {
      if (name != "$schema")
        in_.stop(in_.since(start),
                 "this is an unfilled template placeholder; fill the template in first");
    }
    return std::string(name);
  }

  [[noreturn]] void refuse_without_colon(const std::string& name, const Span& span) {
    if (number_in(name).is_number())
      in_.stop(span,
               "a key is expected here; if this is a number's rest, write it with a decimal point "
               "and no other separator");
    if (in_.sees("="))
      in_.stop(in_.here(),
               "a colon is expected here, not =; the file must be JSON, not Python or TOML");
    in_.stop(span, "a colon and a value must follow this key");
  }

  Json value(const std::string& path, size_t depth, bool on_next_line) {
    const Span start = in_.here();
    if (++values_ > kMaxValues) in_.stop(start, fmt::format("the limit is {} values", kMaxValues));
    if (in_.sees_quote())
      return in_.quoted(path.starts_with('_') || path.find("._") != std::string::npos);
    if (!in_.sees_template() && in_.take("{")) return object(path + ".", "}", start, depth + 1);
    const bool tuple = in_.take("(");
    if (!tuple && !in_.take("[")) return word(path, on_next_line);
    if (tuple)
      in_.note_incompatibility(start, path, "DeepSpeed would not read a tuple; write [...]");
    Json list = Json::array();
    items(tuple ? ")" : "]", start, depth + 1,
          [&] { list.push_back(value(path, depth + 1, false)); });
    return list;
  }

  Json word(const std::string& path, bool on_next_line) {
    const Span start = in_.here();
    const std::string_view text = in_.bare(",}])\"");
    const Span span = in_.since(start);
    if (text.empty())
      in_.stop(start, in_.at_end() ? "the file ends before this value, so it may be cut short"
                                   : "a value is expected here");
    if (text.size() < 400 && Json::accept(text)) return Json::parse(text);

    const auto understood = [&](Json meaning) {
      in_.note_incompatibility(
          span, path,
          fmt::format("DeepSpeed would read {} as text; write {}", text, show(meaning)));
      return meaning;
    };
    const std::string lower = lower_case(text);
    if (lower == "true" || lower == "false") return understood(lower == "true");
    if (text == "None" || lower == "null") return understood(nullptr);
    if (const Json number = number_in(text); number.is_number()) {
      const std::string_view digits = text.substr(text.find_first_not_of("+-"));
      if (digits.size() > 1 && digits[0] == '0' && number.is_number_integer() &&
          std::abs(number.get<double>()) > 7) {
        in_.report(span, path,
                   "has a leading zero, so it may be octal or decimal; remove the zero");
      }
      return understood(number);
    }
    if (!is_placeholder(text) &&
        (on_next_line || text.ends_with(':') || text.find(": ") != std::string_view::npos)) {
      in_.stop(
          span,
          "this looks like YAML, or a value or a comma is missing before it; blocks need braces");
    }
    if (printable(text) != text) in_.stop(span, "this is not UTF-8 text; save the file as UTF-8");
    document_.plain_json = false;
    const bool line_goes_on = in_.sees(",") || in_.sees("}") || in_.sees("]");
    if (line_goes_on && !is_placeholder(text))
      in_.note_incompatibility(
          span, path,
          "DeepSpeed would read the rest of the line as part of this word; put it in quotes");
    return text;
  }

  Document& document_;
  Scanner in_;
  size_t most_keys_;
  size_t keys_ = 0;
  size_t values_ = 0;
};

}  // namespace

Document parse_document(std::string_view bytes, size_t most_keys) {
  Document document;
  const auto refuse = [&](const char* why) {
    document.faults.push_back({Finding::Severity::error, Finding::Kind::syntax, "", 0, why});
    document.complete = false;
    return std::move(document);
  };
  if (bytes.size() > kMaxBytes) return refuse("the file is larger than the limit of 16 MiB");
  if (bytes.starts_with("\x1F\x8B") || bytes.starts_with("PK\x03\x04"))
    return refuse("the file is compressed; unpack it first");
  if (bytes.starts_with("version https://git-lfs"))
    return refuse("the file is a Git LFS pointer; run git lfs pull");
  std::optional<DecodedText> decoded = decode_text(bytes);
  if (!decoded) return refuse("the file is not text, or is damaged; save it as UTF-8");
  document.text = std::move(decoded->text);
  if (!decoded->encoding.empty()) {
    Scanner(document).note_incompatibility(
        {}, "",
        fmt::format("DeepSpeed would not read {}; save the file as UTF-8", decoded->encoding));
  }
  try {
    Parser(document, most_keys).run();
  } catch (const Scanner::Stop&) {
    document.complete = false;
  }
  return document;
}

}  // namespace deepshard::config
