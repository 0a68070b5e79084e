#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::data {

/// A regular expression of a tokenizer.json, on valid UTF-8 of any length.
class Pattern {
 public:
  /// Throws Error.
  explicit Pattern(const std::string& expression);
  /// Matches the longest of the words that start first.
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
