#include <deepshard/common/error.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/config/commands.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

namespace deepshard::launcher {
namespace {

void print_json(const Resolution& resolution, const std::string& file, bool valid,
                bool on_one_line) {
  using Json = nlohmann::ordered_json;
  Json findings = Json::array();
  for (const Finding& finding : resolution.findings) {
    findings.push_back({{"severity", name_of(finding.severity)},
                        {"kind", name_of(finding.kind)},
                        {"key", finding.key},
                        {"line", finding.line > 0 ? Json(finding.line) : Json()},
                        {"column", finding.line > 0 ? Json(finding.column) : Json()},
                        {"message", finding.message}});
  }
  const Json answer{{"file", file},
                    {"valid", valid},
                    {"findings", findings},
                    {"resolved", Json::parse(resolution.resolved_json)}};
  fmt::print("{}\n", answer.dump(on_one_line ? -1 : 2, ' ', false, Json::error_handler_t::replace));
}

bool wants_colour(const std::string& choice) {
  if (choice != "auto") return choice == "always";
  const char* const refusal = std::getenv("NO_COLOR");
  const char* const terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (refusal == nullptr || *refusal == '\0') &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

int validate_one(const std::string& file, const ValidateArguments& arguments) {
  Resolution resolution;
  try {
    ConfigSource source(file);
    for (const std::string& assignment : arguments.overrides) source.set(assignment);
    resolution = resolve(source, {.world_size = arguments.world_size, .optional_batch = true});
  } catch (const Error& fault) {
    fmt::print(stderr, "deepshard: error: {}\n", fault.what());
    const Resolution unread{
        {}, {{Finding::Severity::error, Finding::Kind::syntax, "", 0, fault.what()}}, "{}"};
    if (arguments.json) print_json(unread, file, false, arguments.files.size() > 1);
    return kUsageError;
  }
  for (Finding& finding : resolution.findings) {
    if (arguments.strict && finding.severity == Finding::Severity::warning)
      finding.severity = Finding::Severity::error;
  }
  const bool valid = resolution.valid();
  if (arguments.json) {
    print_json(resolution, file, valid, arguments.files.size() > 1);
  } else {
    const auto count = [&](Finding::Severity severity) {
      return std::ranges::count(resolution.findings, severity, &Finding::severity);
    };
    print_findings(resolution, file, arguments.verbose, arguments.colour);
    const auto hidden = std::ranges::count(resolution.findings, false, &Finding::matters);
    fmt::print(
        "{}: {} (errors: {}, warnings: {}){}\n", printable(file), valid ? "valid" : "not valid",
        count(Finding::Severity::error), count(Finding::Severity::warning),
        arguments.verbose || hidden == 0
            ? ""
            : fmt::format("; --verbose shows {} more note{}", hidden, hidden == 1 ? "" : "s"));
  }
  return valid ? 0 : kFailed;
}

}  // namespace

bool print_findings(const Resolution& resolution, const std::string& file, bool verbose,
                    const std::string& colour) {
  const bool coloured = wants_colour(colour);
  for (const Finding& finding : resolution.findings) {
    if (!verbose && !finding.matters()) continue;
    fmt::print("{}\n", finding.severity == Finding::Severity::note
                           ? describe(finding, file, coloured)
                           : illustrate(finding, file, coloured));
  }
  return resolution.valid();
}

int validate(const ValidateArguments& arguments) {
  int status = 0;
  for (const std::string& file : arguments.files)
    status = std::max(status, validate_one(file, arguments));
  return status;
}

}  // namespace deepshard::launcher
