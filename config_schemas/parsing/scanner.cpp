#include <deepshard/common/text.h>
#include <deepshard/config_schemas/parsing/scanner.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace deepshard::config {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
// Copying from a web page or a word processor leaves these behind. The last is DOS's end of file.
constexpr std::array<std::string_view, 5> kOddSpaces{"\u00A0", "\u200B", kByteOrderMark, "\f",
                                                     "\x1A"};
constexpr std::array<std::array<std::string_view, 2>, 4> kQuotes{
    {{"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}}};

}  // namespace

Scanner::Scanner(Document& document) : document_(document), text_(document.text) {
  if (sees(kByteOrderMark)) at_ = kByteOrderMark.size();
}

bool Scanner::take(std::string_view text) {
  if (!sees(text)) return false;
  advance(text.size());
  return true;
}

void Scanner::advance(size_t bytes) {
  for (; bytes > 0 && !at_end(); --bytes) {
    const auto byte = static_cast<unsigned char>(text_[at_++]);
    if (byte == '\n' || (byte == '\r' && !sees("\n"))) {
      ++line_;
      column_ = 1;
    } else if (byte >> 6U != 2) {
      ++column_;
    }
  }
}

bool Scanner::skip() {
  const int64_t first_line = line_;
  while (!at_end()) {
    const Span start = here();
    if (std::string_view(" \t\r\n").find(text_[at_]) != std::string_view::npos) {
      advance();
    } else if (skip_comment()) {
      document_.plain_json = false;
    } else if (std::ranges::any_of(kOddSpaces, [&](auto space) { return take(space); })) {
      note_incompatibility(
          since(start), "",
          "DeepSpeed would not take this invisible character for a space; remove it");
    } else {
      break;
    }
  }
  return line_ > first_line;
}

bool Scanner::skip_comment() {
  if (sees("//") || sees("#")) {
    advance(std::min(text_.find_first_of("\r\n", at_), text_.size()) - at_);
    return true;
  }
  if (!sees("/*")) return false;
  const size_t end = text_.find("*/", at_ + 2);
  if (end == std::string_view::npos) stop(here(), "this comment is never closed; end it with */");
  advance(end + 2 - at_);
  return true;
}

Span Scanner::since(Span start) const {
  start.length = at_ - start.offset;
  return start;
}

bool Scanner::sees_quote() const {
  return std::ranges::any_of(kQuotes, [&](const auto& pair) { return sees(pair[0]); });
}

std::string Scanner::quoted(bool any_bytes) {
  const Span start = here();
  const auto& [open, close] =
      *std::ranges::find_if(kQuotes, [&](const auto& pair) { return sees(pair[0]); });
  advance(open.size());
  if (open != "\"") document_.plain_json = false;
  if (open.size() > 1)
    note_incompatibility(since(start), "",
                         "DeepSpeed would not read typographic quotes; use plain ones");
  std::string text;
  while (!take(close)) {
    if (at_end() || sees("\n") || sees("\r"))
      stop(since(start), "this text is never closed; end it with a quote on the same line");
    const size_t length = utf8_length(text_.substr(at_));
    if (sees("\\")) {
      unescape(text);
    } else if (length > 0) {
      text += text_.substr(at_, length);
      advance(length);
    } else {
      if (!any_bytes)
        stop(here(),
             "this text is not UTF-8, and its code page cannot be known; save the file as UTF-8");
      note_incompatibility(here(), "",
                           "DeepSpeed would refuse text that is not UTF-8; save the file as UTF-8");
      append_utf8(text, static_cast<unsigned char>(text_[at_]));
      advance();
    }
  }
  return text;
}

void Scanner::unescape(std::string& text) {
  constexpr std::string_view kLetters = "\"'\\/bfnrt";
  constexpr std::string_view kMeanings = "\"'\\/\b\f\n\r\t";
  const Span escape = here();
  advance();
  if (take("u")) {
    char32_t code = hex_unit(escape);
    if (code >> 10U == 0x36 && take("\\u")) {
      const char32_t low = hex_unit(escape);
      if (low >> 10U == 0x37) code = 0x10000 + ((code & 0x3FFU) << 10U) + (low & 0x3FFU);
    }
    if (code >> 11U == 0x1B)
      stop(since(escape), "this escape is half of a surrogate pair; write the whole character");
    return append_utf8(text, code);
  }
  const size_t letter = at_end() ? std::string_view::npos : kLetters.find(text_[at_]);
  if (letter == std::string_view::npos)
    stop(escape, R"(this backslash starts no escape; in a path, write / or \\)");
  text += kMeanings[letter];
  advance();
}

char32_t Scanner::hex_unit(const Span& escape) {
  const std::string_view digits = text_.substr(at_, 4);
  uint16_t unit = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr - digits.data() !=
      4) {
    stop(since(escape), R"(\u needs four hexadecimal digits; in a path, write / or \\)");
  }
  advance(4);
  return unit;
}

std::string_view Scanner::bare(std::string_view ends) {
  const size_t begin = at_;
  size_t end = at_;
  int64_t depth = 0;
  for (size_t i = at_; i < text_.size() && text_[i] != '\n' && text_[i] != '\r'; ++i) {
    const std::string_view rest = text_.substr(i);
    // In a word such as a URL, these characters start no comment.
    const bool after_gap = i > end || (i > begin && text_[begin] != '/' && text_[i - 1] != ':');
    if (after_gap && (rest.starts_with("//") || rest.starts_with("/*") || rest.starts_with('#')))
      break;
    if (depth == 0 && ends.find(rest[0]) != std::string_view::npos) break;
    if (std::ranges::any_of(kOddSpaces, [&](auto space) { return rest.starts_with(space); })) break;
    if (rest[0] == '{' || rest[0] == '(') ++depth;
    if ((rest[0] == '}' || rest[0] == ')') && depth > 0) --depth;
    if (rest[0] != ' ' && rest[0] != '\t') end = i + 1;
  }
  advance(end - begin);
  return text_.substr(begin, end - begin);
}

bool Scanner::sees_template() const {
  if (!sees("{")) return false;
  const std::string_view inside = text_.substr(at_ + 1, 80);
  const size_t end =
      inside.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.");
  return inside.starts_with('{') ||
         (end > 0 && end != std::string_view::npos && inside[end] == '}');
}

void Scanner::report(const Span& span, std::string key, std::string message) {
  document_.faults.push_back(document_.locate(
      {Finding::Severity::error, Finding::Kind::syntax, std::move(key), 0, std::move(message)},
      span));
  if (document_.faults.size() >= kMaxFindings) throw Stop();
}

void Scanner::stop(const Span& span, std::string message) {
  report(span, "", std::move(message));
  throw Stop();
}

void Scanner::note_incompatibility(const Span& span, std::string key, std::string message) {
  document_.plain_json = false;
  auto& noted = document_.incompatibilities;
  const bool repeats = key.empty() && std::ranges::count(noted, message, &Finding::message) > 0;
  if (repeats || noted.size() >= 100) return;
  noted.push_back(document_.locate(
      {Finding::Severity::warning, Finding::Kind::syntax, std::move(key), 0, std::move(message)},
      span));
}

}  // namespace deepshard::config
