#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::data {

/// A regular expression from a tokenizer.json. It matches valid UTF-8 of any length.
class Pattern {
 public:
  /// Compiles an expression. Throws Error if it is invalid or not supported.
  explicit Pattern(const std::string& expression);
  /// Makes a pattern that matches any of `words`. Of those that start first, it takes the longest.
  static Pattern any_of(const std::vector<std::string>& words);

  /// Visits all of the text in order: each match, and each stretch between two.
  void split(std::string_view text,
             c10::function_ref<void(std::string_view, bool matched)> visit) const;

 private:
  struct Compiled;

  Pattern();
  std::shared_ptr<Compiled> compiled_;
};

}  // namespace deepshard::data
