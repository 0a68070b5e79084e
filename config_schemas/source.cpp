#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/source.h>

#include <utility>

namespace deepshard {

ConfigSource::ConfigSource(const std::filesystem::path& file)
    : name_(file.string()), text_(config::read_text(file)) {}

ConfigSource::ConfigSource(const std::string& file) : ConfigSource(std::filesystem::path(file)) {}

ConfigSource::ConfigSource(const char* file) : ConfigSource(std::filesystem::path(file)) {}

ConfigSource ConfigSource::from_text(std::string json, std::string name) {
  ConfigSource source;
  source.name_ = std::move(name);
  source.text_ = std::move(json);
  return source;
}

ConfigSource& ConfigSource::set(std::string assignment) {
  overrides_.push_back(std::move(assignment));
  return *this;
}

}  // namespace deepshard
