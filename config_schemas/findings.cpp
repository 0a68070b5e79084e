#include <deepshard/config_schemas/findings.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace deepshard {

std::string_view name_of(Finding::Severity severity) {
  constexpr std::array kNames{"error", "warning", "note"};
  return kNames.at(static_cast<size_t>(severity));
}

std::string_view name_of(Finding::Kind kind) {
  constexpr std::array kNames{"syntax", "invalid",     "unknown", "deprecated",
                              "idle",   "unsupported", "default"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe(const Finding& finding, std::string_view file) {
  std::string text = fmt::format(
      "{}{}: {}: {}{}{}", file, finding.line > 0 ? fmt::format(":{}", finding.line) : "",
      name_of(finding.severity), finding.key, finding.key.empty() ? "" : ": ", finding.message);
  // A key may hold line breaks or terminal escapes.
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text;
}

}  // namespace deepshard
