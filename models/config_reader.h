#pragma once

#include <deepshard/config_schemas/parsing/document.h>

namespace deepshard::models {

/// Reads and checks the values of a Hugging Face config.json. If a key is absent or null, its
/// `field` stays unchanged.
class ConfigReader {
 public:
  static constexpr int64_t kMostLayers = 4096;

  ConfigReader(std::string file, config::Json root)
      : file_(std::move(file)), root_(std::move(root)) {}

  const config::Json& operator[](std::string_view key) const { return config::lookup(root_, key); }

  /// Throws an Error that names the key, its value and what is `allowed`.
  [[noreturn]] void refuse(std::string_view key, std::string_view allowed) const;

  void size(std::string_view key, int64_t& field, int64_t highest = int64_t{1} << 30) const;
  void fraction(std::string_view key, double& field) const;
  void positive(std::string_view key, double& field) const;
  void flag(std::string_view key, bool& field) const;
  /// Throws Error if the key has a value other than `value`.
  void only(std::string_view key, const config::Json& value) const;

 private:
  std::string file_;
  config::Json root_;
};

}  // namespace deepshard::models
