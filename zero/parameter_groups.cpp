#include <deepshard/config_schemas/fail.h>
#include <deepshard/zero/parameter_groups.h>
#include <fnmatch.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

bool fits(const std::string& pattern, const NamedTensor& weight) {
  return std::ranges::any_of(weight.names, [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace

std::vector<WeightSettings> assign_groups(const Inventory& inventory, const Config& config) {
  for (const ParameterGroup& group : config.parameter_groups) {
    for (const std::string& pattern : group.match) {
      const auto fitting = [&](const NamedTensor& weight) { return fits(pattern, weight); };
      if (std::ranges::none_of(inventory.weights, fitting) &&
          std::ranges::none_of(inventory.constants, fitting)) {
        fail(
            R"(deepshard.parameter_groups: "{}" matches no weight; names look like "{}", and * matches any text)",
            pattern, inventory.weights.back().name());
      }
    }
  }
  const double decay = config.optimizer.weight_decay;
  std::vector<WeightSettings> settings;
  for (const NamedTensor& weight : inventory.weights) {
    const auto group = std::ranges::find_if(config.parameter_groups, [&](const ParameterGroup& g) {
      return std::ranges::any_of(g.match,
                                 [&](const auto& pattern) { return fits(pattern, weight); });
    });
    settings.push_back(group == config.parameter_groups.end()
                           ? WeightSettings{1, decay}
                           : WeightSettings{group->lr_scale, group->weight_decay.value_or(decay)});
  }
  return settings;
}

}  // namespace deepshard::zero
