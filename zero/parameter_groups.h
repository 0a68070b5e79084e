#pragma once

#include <deepshard/zero/inventory.h>

#include <vector>

namespace deepshard::zero {

struct WeightSettings {
  double lr_scale = 1;
  double weight_decay = 0;
};

/// By weight. Throws Error if a pattern fits no weight, which is nearly always a typo.
std::vector<WeightSettings> assign_groups(const Inventory& inventory, const Config& config);

}  // namespace deepshard::zero
