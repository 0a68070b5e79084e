#pragma once

#include <deepshard/config_schemas/parsing/document.h>

#include <exception>

namespace deepshard::config {

/// Reads the tokens of a document: white space, comments, quoted text and bare words.
class Scanner {
 public:
  /// Parsing ends with this exception, once the fault has been recorded in the document.
  struct Stop : std::exception {};

  explicit Scanner(Document& document);

  bool at_end() const { return at_ == text_.size(); }
  bool sees(std::string_view text) const { return text_.substr(at_).starts_with(text); }
  bool take(std::string_view text);
  /// Skips white space and comments. Returns whether they held a line break.
  bool skip();

  /// Returns the span of the next character.
  Span here() const { return {at_, at_end() ? 0U : 1U, line_, column_}; }
  Span since(Span start) const;

  bool sees_quote() const;
  /// Reads a quoted string. With `any_bytes`, text that is not UTF-8 is read as Latin-1 rather than
  /// refused.
  std::string quoted(bool any_bytes);
  /// Reads an unquoted word up to the end of the line, a comment, or one of `ends` outside any
  /// braces of its own.
  std::string_view bare(std::string_view ends);
  /// Returns whether a template such as {{name}} or {name} follows, rather than a block.
  bool sees_template() const;

  void report(const Span& span, std::string key, std::string message);
  [[noreturn]] void stop(const Span& span, std::string message);
  /// Records syntax that DeepSpeed would refuse or misread.
  void note_incompatibility(const Span& span, std::string key, std::string message);

 private:
  void advance(size_t bytes = 1);
  bool skip_comment();
  void unescape(std::string& text);
  char32_t hex_unit(const Span& escape);

  Document& document_;
  std::string_view text_;
  size_t at_ = 0;
  int64_t line_ = 1;
  int64_t column_ = 1;
};

}  // namespace deepshard::config
