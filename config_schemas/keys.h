#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/config_schemas/document.h>

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::config {

enum class Type { block, boolean, integer, number, choice, folder, betas, groups, any };

enum class Support {
  applied,
  idle,     ///< has no effect here, for the reason in `help`
  unwired,  ///< not acted on; the results are the same without it
  refused,  ///< not acted on, and an error when switched on, because it would change the results
};

struct Range {
  double lowest = 0;
  double highest = std::numeric_limits<double>::infinity();
  bool below_highest = false;
};

/// One row of the table. A path may have several rows, with different `only_for`.
struct Key {
  std::string_view path;
  Type type = Type::any;
  Json fallback{};                                ///< null: none
  void (*store)(Config&, const Json&) = nullptr;  ///< a choice arrives as its index
  std::string_view help{};
  std::vector<std::string_view> only_for{};  ///< values of the `type` of the top-level block
  Range range{};
  std::vector<std::string_view> choices{};
  bool required = false;
  Support support = Support::applied;
};

std::span<const Key> keys();

/// The row for `path` that applies when its block's type is `block_type`, or null.
const Key* find_key(std::string_view path, std::string_view block_type);

/// The canonical form of a value ("8" and 8.0 become 8), or nothing if the key does not allow it.
std::optional<Json> coerce(const Key& key, const Json& value);

/// What `coerce` accepts, in words.
std::string allowed(const Key& key);

/// docs/config-keys.md
std::string reference_page();

}  // namespace deepshard::config
