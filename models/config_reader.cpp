#include <deepshard/common/fail.h>
#include <deepshard/models/config_reader.h>

#include <cmath>

namespace deepshard::models {

void ConfigReader::refuse(std::string_view key, std::string_view allowed) const {
  fail("{}: {} is {}, but must be {}", file_, key,
       (*this)[key].is_null() ? "absent" : config::show((*this)[key]), allowed);
}

void ConfigReader::size(std::string_view key, int64_t& field, int64_t highest) const {
  const config::Json& value = (*this)[key];
  if (value.is_null()) return;
  if (!value.is_number() || value < 1 || value > highest ||
      value != std::floor(value.get<double>()))
    refuse(key, fmt::format("a whole number from 1 to {}", highest));
  field = value.get<int64_t>();
}

void ConfigReader::fraction(std::string_view key, double& field) const {
  const config::Json& value = (*this)[key];
  if (value.is_null()) return;
  if (!value.is_number() || value < 0 || value > 1) refuse(key, "a number from 0 to 1");
  field = value.get<double>();
}

void ConfigReader::positive(std::string_view key, double& field) const {
  const config::Json& value = (*this)[key];
  if (value.is_null()) return;
  if (!value.is_number() || !(value > 0) || value > 1e30) refuse(key, "a number above 0");
  field = value.get<double>();
}

void ConfigReader::flag(std::string_view key, bool& field) const {
  const config::Json& value = (*this)[key];
  if (value.is_null()) return;
  if (!value.is_boolean()) refuse(key, "true or false");
  field = value.get<bool>();
}

void ConfigReader::only(std::string_view key, const config::Json& value) const {
  if (!(*this)[key].is_null() && (*this)[key] != value)
    refuse(key, value.dump() + ", as nothing else is supported");
}

}  // namespace deepshard::models
