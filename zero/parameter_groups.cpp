#include <deepshard/config_schemas/fail.h>
#include <deepshard/zero/parameter_groups.h>
#include <fnmatch.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

bool fits(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace

void require_matches(const std::vector<std::string>& names, const Config& config) {
  for (const ParameterGroup& group : config.parameter_groups) {
    for (const std::string& pattern : group.match) {
      if (!fits(pattern, names)) {
        fail(
            R"(deepshard.parameter_groups: "{}" matches no weight; names look like "{}", and * matches any text)",
            pattern, names.back());
      }
    }
  }
}

std::vector<WeightSettings> assign_groups(const Inventory& inventory, const Config& config) {
  const double decay = config.optimizer.weight_decay;
  std::vector<WeightSettings> settings;
  for (const NamedTensor& weight : inventory.weights) {
    const auto group = std::ranges::find_if(config.parameter_groups, [&](const ParameterGroup& g) {
      return std::ranges::any_of(g.match,
                                 [&](const auto& pattern) { return fits(pattern, weight.names); });
    });
    settings.push_back(group == config.parameter_groups.end()
                           ? WeightSettings{1, decay}
                           : WeightSettings{group->lr_scale, group->weight_decay.value_or(decay)});
  }
  return settings;
}

}  // namespace deepshard::zero
