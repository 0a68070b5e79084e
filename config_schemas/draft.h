#pragma once

#include <deepshard/config_schemas/document.h>
#include <deepshard/config_schemas/resolve.h>
#include <fmt/format.h>

#include <set>

namespace deepshard::config {

/// A config on its way from text to a Config.
struct Draft {
  const ResolveOptions& options;
  Document document;
  Json values = Json::object();                   ///< checked and canonical; later, with defaults
  std::set<std::string, std::less<>> given{};     ///< keys with a valid value from the user
  std::set<std::string, std::less<>> unfilled{};  ///< keys left as "auto"
  std::set<std::string, std::less<>> rejected{};  ///< keys with an error
  std::vector<Finding> findings{};

  const Json& operator[](std::string_view key) const { return lookup(values, key); }

  template <class... Args>
  void report(Finding::Severity severity, Finding::Kind kind, std::string_view key,
              fmt::format_string<Args...> message, Args&&... args) {
    const auto line = document.lines.find(key);
    findings.push_back({severity, kind, std::string(key),
                        line == document.lines.end() ? 0 : line->second,
                        fmt::format(message, std::forward<Args>(args)...)});
    if (severity == Finding::Severity::error) rejected.emplace(key);
  }
};

/// Rewrites old and alternative spellings in the document.
void modernize(Draft& draft);

/// Defaults and limits that depend on other keys.
void apply_rules(Draft& draft);

}  // namespace deepshard::config
