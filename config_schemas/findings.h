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
};

std::string_view name_of(Finding::Severity severity);
std::string_view name_of(Finding::Kind kind);

/// "file:line: severity: key: message", on one line.
std::string describe(const Finding& finding, std::string_view file);

}  // namespace deepshard
