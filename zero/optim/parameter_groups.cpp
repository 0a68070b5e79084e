#include <deepshard/common/fail.h>
#include <deepshard/zero/optim/parameter_groups.h>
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

bool fits_any(const std::vector<std::string>& patterns, const std::vector<std::string>& names) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return fits(pattern, names); });
}

void require_matches(const std::vector<std::string>& names, const std::vector<std::string>& buffers,
                     const Config& config) {
  for (const std::string& pattern : config.local_buffers) {
    if (buffers.empty()) fail("deepshard.local_buffers: the model has no buffers; remove the key");
    if (!fits(pattern, buffers))
      fail(
          R"(deepshard.local_buffers: "{}" matches no buffer; names look like "{}", and * matches any text)",
          pattern, buffers.back());
  }
  const auto require = [&](std::string_view key, const std::vector<std::string>& patterns) {
    for (const std::string& pattern : patterns) {
      if (!fits(pattern, names))
        fail(R"({}: "{}" matches no parameter; names look like "{}", and * matches any text)", key,
             pattern, names.back());
    }
  };
  for (const ParameterGroup& group : config.parameter_groups)
    require("deepshard.parameter_groups", group.match);
  if (config.fp8.enabled) require("deepshard.fp8.exclude", config.fp8.exclude);
}

std::vector<ParamSettings> assign_groups(const ParamList& param_list, const Config& config) {
  std::vector<ParamSettings> settings;
  for (const NamedTensor& param : param_list.params) {
    const bool decays = config.decay_biases_and_norms || param.tensor.dim() >= 2;
    const std::optional<double> decay = decays ? std::nullopt : std::optional(0.0);
    const auto group = std::ranges::find_if(config.parameter_groups, [&](const ParameterGroup& g) {
      return fits_any(g.match, param.names);
    });
    settings.push_back(
        group == config.parameter_groups.end()
            ? ParamSettings{1, decay}
            : ParamSettings{group->lr_scale, group->weight_decay ? group->weight_decay : decay});
  }
  return settings;
}

}  // namespace deepshard::zero
