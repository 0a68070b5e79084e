#pragma once

#include <deepshard/config_schemas/keys.h>
#include <deepshard/config_schemas/resolve.h>
#include <fmt/format.h>

#include <set>

namespace deepshard::config {

/// The working state of `resolve`: a partly checked config, and the findings so far.
struct Draft {
  const ResolveOptions& options;
  Document document;
  Json values = Json::object();                   ///< checked and canonical; later, with defaults
  std::set<std::string, std::less<>> given{};     ///< keys with a valid value from the user
  std::set<std::string, std::less<>> unfilled{};  ///< keys left as "auto"
  std::set<std::string, std::less<>> filled{};    ///< keys whose "auto" the caller supplied
  std::set<std::string, std::less<>> rejected{};  ///< keys with an error
  std::vector<Finding> findings{};

  const Json& operator[](std::string_view key) const { return lookup(values, key); }

  template <class... Args>
  void report(Finding::Severity severity, Finding::Kind kind, std::string_view key,
              fmt::format_string<Args...> message, Args&&... args) {
    add({severity, kind, std::string(key), 0, fmt::format(message, std::forward<Args>(args)...)});
  }
  /// Adds a note that the user should act on.
  template <class... Args>
  void advise(Finding::Kind kind, std::string_view key, fmt::format_string<Args...> message,
              Args&&... args) {
    add({.severity = Finding::Severity::note,
         .kind = kind,
         .key = std::string(key),
         .message = fmt::format(message, std::forward<Args>(args)...),
         .actionable = true});
  }

  /// Adds a warning for users who share the file with DeepSpeed. Training does not show it.
  void unlike_deepspeed(std::string_view key, std::string_view how);
  void add(Finding finding);
};

/// Gives blocks and keys their canonical names, so that overrides find them.
void fold_names(Draft& draft);
/// Rewrites old and alternative spellings in the document.
void modernize(Draft& draft);
/// Returns a valid config's settings as they were written, with the overrides, in their present
/// spellings.
Json written_settings(const ConfigSource& source);

/// Warns of a value that DeepSpeed would refuse or misread in this form. `checked` is the value's
/// canonical form.
void compare_value(Draft& draft, const Key& key, const Json& written, const Json& checked);
/// Warns of combinations of keys that DeepSpeed would refuse.
void compare_combinations(Draft& draft);
/// Returns whether DeepSpeed refuses an unknown key at this path, rather than ignoring it.
bool deepspeed_is_strict(std::string_view path);

/// Applies the defaults and checks the limits that depend on other keys.
void apply_rules(Draft& draft);

}  // namespace deepshard::config
