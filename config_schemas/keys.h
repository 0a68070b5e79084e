#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/config_schemas/parsing/document.h>

#include <array>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::config {

enum class Type {
  block,
  boolean,
  integer,
  size,  ///< in bytes, or with a unit
  number,
  choice,
  folder,
  text,
  names,
  counts,
  betas,
  groups,
  any
};

enum class Support {
  applied,
  idle,     ///< has no effect here, for the reason in `help`
  ignored,  ///< not acted on; the results are the same without it
  refused,  ///< not acted on, and an error when switched on, because it would change the results
};

struct Range {
  double lowest = 0;
  double highest = std::numeric_limits<double>::infinity();
  bool below_highest = false;
};

/// Describes how a key's value is written into the Config.
struct Store {
  void (*write)(Config&, const Json&) = nullptr;  ///< a choice arrives as its index
  std::string_view field{};                       ///< as it is spelt in the source
};

/// One row of the table of keys. A path may have several rows, with different `only_for`.
struct Key {
  std::string_view path;
  Type type = Type::any;
  Json fallback{};  ///< the default; null if there is none
  Store store{};
  std::string_view help{};
  std::vector<std::string_view> only_for{};  ///< values of the `type` of the top-level block
  Range range{};
  std::vector<std::string_view> choices{};
  bool required = false;
  Support support = Support::applied;
  std::string_view subsystem{};             ///< the folder whose code acts on it
  std::vector<std::string_view> members{};  ///< the known keys of a block that is not acted on
};

inline std::string_view top_block(std::string_view path) { return path.substr(0, path.find('.')); }
inline std::string_view last_name(std::string_view path) {
  return path.substr(path.rfind('.') + 1);
}

/// Returns all rows of the table.
std::span<const Key> keys();

/// These names are rewritten before the table is consulted, as are the stage 3 keys that lack their
/// `stage3_` prefix.
inline constexpr std::array<std::string_view, 5> kOldSpellings{
    "bfloat16", "allgather_size", "zero_optimization.cpu_offload",
    "zero_optimization.cpu_offload_param",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save"};

/// Returns the row for `path` that applies when its block's type is `block_type`, or null.
const Key* find_key(std::string_view path, std::string_view block_type);

/// Returns the canonical form of a value ("8" and 8.0 become 8), or nothing if the key does not
/// allow it.
std::optional<Json> coerce(const Key& key, const Json& value);

/// Describes in words what `coerce` accepts for a key.
std::string allowed(const Key& key);

/// Generates the text of docs/reference/config-keys.md.
std::string reference_page();

/// Generates the text of config_schemas/ds_config.schema.json.
std::string json_schema();

}  // namespace deepshard::config
