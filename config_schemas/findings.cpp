#include <deepshard/common/text.h>
#include <deepshard/config_schemas/findings.h>
#include <fmt/format.h>

#include <array>

namespace deepshard {
namespace {

std::string paint(const std::string& text, Finding::Severity severity, bool colour) {
  constexpr std::array kColours{31, 35, 36};
  return colour
             ? fmt::format("\033[1;{}m{}\033[0m", kColours.at(static_cast<size_t>(severity)), text)
             : text;
}

}  // namespace

std::string_view name_of(Finding::Severity severity) {
  constexpr std::array kNames{"error", "warning", "note"};
  return kNames.at(static_cast<size_t>(severity));
}

std::string_view name_of(Finding::Kind kind) {
  constexpr std::array kNames{"syntax", "invalid",     "unknown", "deprecated",
                              "idle",   "unsupported", "default"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe(const Finding& finding, std::string_view file, bool colour) {
  const std::string place =
      finding.line > 0 ? fmt::format(":{}:{}", finding.line, finding.column) : "";
  return fmt::format("{}{}: {} {}{}{}", printable(file), place,
                     paint(fmt::format("{}:", name_of(finding.severity)), finding.severity, colour),
                     printable(finding.key), finding.key.empty() ? "" : ": ",
                     printable(finding.message));
}

std::string illustrate(const Finding& finding, std::string_view file, bool colour) {
  std::string text = describe(finding, file, colour);
  if (finding.excerpt.empty()) return text;
  const std::string underline = "^" + std::string(std::max<size_t>(finding.mark_width, 1) - 1, '~');
  return fmt::format("{}\n{:>5} | {}\n      | {}{}", text, finding.line, finding.excerpt,
                     std::string(finding.mark_begin, ' '),
                     paint(underline, finding.severity, colour));
}

}  // namespace deepshard
