#include <ATen/ops/cat.h>
#include <deepshard/engine/features/adascale.h>

#include <cmath>

namespace deepshard::engine {

GradVariance measure_variance(const HostStats& totals, const zero::GradReducer& gradients,
                              const Mesh& mesh) {
  // One rank of each tensor group speaks for the replicated weights, and one stage for the count.
  const bool leads = mesh.tensor().rank() == 0;
  const at::Tensor squares = gradients.spread().slice(1, leads ? 0 : 1).sum(1);
  const bool counts = leads && mesh.pipeline().rank() == 0;
  const at::Tensor figures =
      at::cat({squares, squares.new_full({1}, counts ? totals.own_passes : 0)});
  for (const Group* group : {&mesh.data(), &mesh.tensor(), &mesh.pipeline()})
    group->all_reduce(figures, {"step: AdaScale's figures"});
  const at::Tensor read = figures.cpu();
  const auto* figure = read.const_data_ptr<double>();
  const double unit = totals.unit * totals.unit;
  return {figure[2], figure[0] * unit / totals.count,
          figure[1] * unit / (totals.count * totals.count)};
}

AdaScale::AdaScale(const AdaScaleConfig& config, int64_t count, double clip_limit)
    : scale_each_(config.scale.value_or(count) / static_cast<double>(count)),
      smoothing_(config.smoothing.value_or(std::max(0.0, 1 - static_cast<double>(count) / 1000))),
      clip_limit_(clip_limit) {}

double AdaScale::hear(const GradVariance& spread) {
  const double scale = scale_each_ * spread.count;  // a short last window is a smaller batch
  auto& [variance, square] = estimates;
  if (spread.count > 1 && std::isfinite(spread.mean_square + spread.square_of_mean)) {
    // A floor above 0 would take small, identical gradients for noise.
    const double of_mean =
        std::max(0.0, (spread.mean_square - spread.square_of_mean) / (spread.count - 1));
    // Unclipped, one spike would outweigh hundreds of updates.
    const double clipped =
        clip_limit_ > 0 ? std::min(1.0, clip_limit_ * clip_limit_ / spread.square_of_mean) : 1;
    variance = std::lerp(clipped * scale * of_mean, variance, smoothing_);
    square =
        std::lerp(clipped * std::max(0.0, spread.square_of_mean - of_mean), square, smoothing_);
  }
  return variance > 0 && scale > 1 ? (variance + square) / (variance / scale + square) : 1;
}

}  // namespace deepshard::engine
