#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace deepshard {

/// One thing that is wrong with a config, or worth knowing about it.
struct Finding {
  enum class Severity { error, warning, note };
  enum class Kind { syntax, invalid, unknown, deprecated, idle, unsupported, defaulted };

  Severity severity{};
  Kind kind{};
  std::string key;  ///< dotted; empty if the finding is about the whole file
  int64_t line{};   ///< from 1; 0 if the key is not in the file
  std::string message;
  int64_t column{};       ///< from 1, in characters
  std::string excerpt{};  ///< the source line, or a part of it, safe to print
  size_t mark_begin{};    ///< what to underline in it, in characters
  size_t mark_width{};
  bool actionable = false;  ///< for a note: the run may not do what its author expects

  /// Returns whether the finding is shown without --verbose.
  bool matters() const { return severity != Severity::note || actionable; }
};

std::string_view name_of(Finding::Severity severity);
std::string_view name_of(Finding::Kind kind);

/// Formats a finding on one line, as "file:line:column: severity: key: message".
std::string describe(const Finding& finding, std::string_view file, bool colour = false);

/// Formats a finding as `describe` does, and adds the underlined source line if there is one.
std::string illustrate(const Finding& finding, std::string_view file, bool colour = false);

}  // namespace deepshard
