#pragma once

#include <deepshard/config_schemas/keys.h>

namespace deepshard::config {

using Names = std::vector<std::string_view>;
inline constexpr Store kNoField;
inline const Json kNone;

/// Builds the table of keys. `in`, `only_for`, `required` and `is` modify the last row added.
class Table {
 public:
  Table& add(std::string_view path, Type type, Json fallback, Store store, std::string_view help) {
    rows_.push_back({path, type, std::move(fallback), store, help});
    rows_.back().subsystem = subsystem_;
    return *this;
  }
  Table& block(std::string_view path, std::string_view help = {}) {
    return add(path, Type::block, kNone, kNoField, help);
  }
  Table& choice(std::string_view path, Names choices, Json fallback, Store store,
                std::string_view help) {
    add(path, Type::choice, std::move(fallback), store, help);
    rows_.back().choices = std::move(choices);
    return *this;
  }
  /// Adds keys whose values are never read.
  void without_effect(Support support, std::string_view help, const Names& paths) {
    for (const std::string_view path : paths) {
      add(path, Type::any, kNone, kNoField, help).is(support);
    }
  }

  /// Adds a block that is not acted on, but whose misspelt keys should still be reported.
  void opaque(std::string_view path, Support support, Names members) {
    add(path, Type::any, kNone, kNoField, {}).is(support).set(&Key::members, std::move(members));
  }
  /// Names the folder whose code acts on the rows that follow.
  void taken_by(std::string_view subsystem) { subsystem_ = subsystem; }

  Table& in(Range range) { return set(&Key::range, range); }
  Table& only_for(Names types) { return set(&Key::only_for, std::move(types)); }
  Table& required() { return set(&Key::required, true); }
  Table& is(Support support) { return set(&Key::support, support); }

  std::vector<Key> take() { return std::move(rows_); }

 private:
  template <class T>
  Table& set(T Key::* field, T value) {
    rows_.back().*field = std::move(value);
    return *this;
  }

  std::vector<Key> rows_;
  std::string_view subsystem_;
};

}  // namespace deepshard::config
