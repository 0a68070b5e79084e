#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/config_schemas/findings.h>
#include <deepshard/config_schemas/source.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace deepshard {

struct ResolveOptions {
  /// The number of ranks. If it is absent, the batch sizes need only fit some number of ranks.
  std::optional<int64_t> world_size{};
  /// The values that replace "auto", as JSON text by dotted key.
  std::map<std::string, std::string> auto_values{};
  /// The optimizer block to use if the config has none, as JSON text.
  std::string default_optimizer{};
  /// Whether values that only a run can supply (an optimizer, an "auto") must be known by now.
  bool for_training = false;
  /// Whether the application supplies an optimizer or a schedule, which replaces the config's.
  bool client_optimizer = false;
  bool client_schedule = false;
  /// Whether a missing batch size is only a warning. The train command has a default for it.
  bool optional_batch = false;
};

/// One value of the resolved config.
struct Setting {
  enum class Origin { file, override, automatic, fallback, derived };

  std::string key;
  std::string value;  ///< as JSON
  Origin origin;
  int64_t line;
  std::string_view subsystem;  ///< empty if nothing acts on it
};

/// The result of `resolve`.
struct Resolution {
  Config config;  ///< meaningful if valid() and resolved for training
  std::vector<Finding> findings;
  std::string resolved_json;  ///< the nested config, with defaults filled in

  std::vector<Setting> settings{};

  bool valid() const;
  /// Throws an Error that shows the errors and warnings, unless the config is valid.
  void require_valid(const std::string& source_name) const;
  /// Returns the setting of a key, or null if the key has no value.
  const Setting* find(std::string_view key) const;
};

/// Parses and checks a config, and fills in its defaults. It reports every fault as a finding
/// rather than by throwing.
Resolution resolve(const ConfigSource& source, const ResolveOptions& options);

}  // namespace deepshard
