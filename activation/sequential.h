#pragma once

#include <deepshard/activation/checkpoint.h>
#include <deepshard/common/error.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace deepshard {
namespace activation {

template <class Layer, class... Extras>
at::Tensor run_layers(const std::vector<Layer>& layers, at::Tensor x, const Extras&... extras) {
  for (const Layer& layer : layers) {
    if constexpr (ErasedModule<Layer>) {
      x = Layer(layer).forward(std::move(x), extras...);
    } else {
      x = call_with_copies(layer, std::move(x), extras...);
    }
  }
  return x;
}

}  // namespace activation

/// Runs `x = layer->forward(x, extras...)` for each layer, divided into `regions` checkpointed
/// regions of nearly equal length, with at most one region per layer. The default for `regions` is
/// the engine's `number_checkpoints`, or else one per layer. `layers` is a torch::nn::Sequential or
/// a range of modules.
template <class Layers, class... Extras>
at::Tensor checkpoint_sequential(const Layers& layers, std::optional<int64_t> regions, at::Tensor x,
                                 const Extras&... extras) {
  if constexpr (activation::ModuleHandle<Layers>) {
    return checkpoint_sequential(*layers, regions, std::move(x), extras...);
  } else {
    using Layer = std::ranges::range_value_t<Layers>;
    static_assert(activation::SafeToRepeat<Layer> || activation::ErasedModule<Layer>,
                  "the layers must be modules");
    if (regions && *regions < 1) throw Error("checkpoint_sequential needs 1 or more regions");
    const std::vector<Layer> all(layers.begin(), layers.end());
    const int64_t length = std::ssize(all);
    const int64_t count =
        std::min(length, regions.value_or(activation::configured_regions().value_or(length)));
    for (int64_t i = 0; i < count; ++i) {
      std::vector<Layer> part(all.begin() + i * length / count,
                              all.begin() + (i + 1) * length / count);
      x = checkpoint(activation::run_layers<Layer, std::decay_t<const Extras>...>, std::move(part),
                     std::move(x), extras...);
    }
    return x;
  }
}

}  // namespace deepshard
