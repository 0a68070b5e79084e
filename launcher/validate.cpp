#include <deepshard/config_schemas/error.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/launcher/commands.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace deepshard::launcher {
namespace {

using Json = nlohmann::ordered_json;

void print_json(const Resolution& resolution, bool valid) {
  Json findings = Json::array();
  for (const Finding& finding : resolution.findings) {
    findings.push_back({{"severity", name_of(finding.severity)},
                        {"kind", name_of(finding.kind)},
                        {"key", finding.key},
                        {"line", finding.line > 0 ? Json(finding.line) : Json()},
                        {"message", finding.message}});
  }
  const Json answer{{"valid", valid},
                    {"findings", findings},
                    {"resolved", Json::parse(resolution.resolved_json)}};
  fmt::print("{}\n", answer.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

int validate(const ValidateArguments& arguments) {
  Resolution resolution;
  try {
    ConfigSource source(arguments.config);
    for (const std::string& assignment : arguments.overrides) source.set(assignment);
    resolution = resolve(source, {.world_size = arguments.world_size});
  } catch (const Error& fault) {
    fmt::print(stderr, "deepshard: {}\n", fault.what());
    return kWrongCall;
  }
  const auto count = [&](Finding::Severity severity) {
    return std::ranges::count(resolution.findings, severity, &Finding::severity);
  };
  const auto warnings = count(Finding::Severity::warning);
  const bool valid = resolution.valid() && (!arguments.strict || warnings == 0);
  if (arguments.json) {
    print_json(resolution, valid);
  } else {
    for (const Finding& finding : resolution.findings) {
      fmt::print("{}\n", describe(finding, arguments.config));
    }
    fmt::print("{}: {} (errors: {}, warnings: {})\n", arguments.config,
               valid ? "valid" : "not valid", count(Finding::Severity::error), warnings);
  }
  return valid ? 0 : kFailed;
}

}  // namespace deepshard::launcher
