#include <ATen/ops/cat.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/features/adascale.h>

#include <cmath>

namespace deepshard::engine {

/// Collective. The host waits for the result.
AdaScale::GradVariance AdaScale::measure_variance(const HostStats& totals) const {
  const Mesh& mesh = environment_.mesh;
  // One rank of each tensor group contributes the replicated parameters, and one stage contributes
  // the count.
  const bool leads = mesh.tensor().rank() == 0;
  const at::Tensor squares = gradients_.variance_stats().slice(1, leads ? 0 : 1).sum(1);
  const bool counts = leads && mesh.pipeline().rank() == 0;
  const at::Tensor stats =
      at::cat({squares, squares.new_full({1}, counts ? totals.local_passes : 0)});
  for (const MeshAxis axis : kMeshAxes)
    mesh[axis].all_reduce(stats, {"step: AdaScale's statistics"});
  const at::Tensor read = stats.cpu();
  const auto* stat = read.const_data_ptr<double>();
  const double unit = totals.unit * totals.unit;
  // In a sum over the micro-batches, each loss is already divided by their number.
  const double each = totals.is_mean ? 1 : static_cast<double>(totals.micro_batches);
  return {stat[2], stat[0] * unit * each / totals.count,
          stat[1] * unit / (totals.count * totals.count)};
}

AdaScale::AdaScale(const Environment& environment, const zero::GradReducer& gradients)
    : environment_(environment), gradients_(gradients) {
  const Config& config = environment.config;
  const int64_t count = config.batch.global / config.batch.micro;
  scale_each_ = config.adascale.scale.value_or(count) / static_cast<double>(count);
  smoothing_ =
      config.adascale.smoothing.value_or(std::max(0.0, 1 - static_cast<double>(count) / 1000));
}

void AdaScale::check_backward(const GradAccumulator& accumulator) const {
  if (accumulator.has_open_micro_batch())
    fail("AdaScale needs each micro-batch's gradient from one backward; add up the losses first");
}

void AdaScale::after_reduce(Step& step) {
  position_before_ = step.counters.position();
  step.lr_gain = update_gain(measure_variance(step.totals));
}

void AdaScale::on_commit(const Update& update, const checkpoints::Counters& counters) {
  const int64_t end = environment_.config.scheduler.total_steps;
  if (position_before_ >= end || counters.position() < end) return;
  environment_.log(
      fmt::format("note: with AdaScale, step {} has reached the schedule's total_num_steps, {}; "
                  "training can end here",
                  update.step, end));
}

void AdaScale::save_state(checkpoints::StateDict& state) const {
  state.counters.variance = variance_;
  state.counters.square = square_;
}

void AdaScale::load_state(const checkpoints::LoadedState& state) {
  if (!state.resumes) return;
  variance_ = state.counters.variance;
  square_ = state.counters.square;
}

/// Updates the estimates, and returns the gain. Statistics that are not finite are ignored.
double AdaScale::update_gain(const GradVariance& stats) {
  const double scale = scale_each_ * stats.count;  // a short last window is a smaller batch
  const double clip_limit = environment_.config.gradient_clipping;
  if (stats.count > 1 && std::isfinite(stats.mean_square + stats.square_of_mean)) {
    // A floor above 0 would take small, identical gradients for noise.
    const double of_mean =
        std::max(0.0, (stats.mean_square - stats.square_of_mean) / (stats.count - 1));
    // Without clipping, one spike would outweigh hundreds of steps.
    const double clipped =
        clip_limit > 0 ? std::min(1.0, clip_limit * clip_limit / stats.square_of_mean) : 1;
    variance_ = std::lerp(clipped * scale * of_mean, variance_, smoothing_);
    square_ =
        std::lerp(clipped * std::max(0.0, stats.square_of_mean - of_mean), square_, smoothing_);
  }
  return variance_ > 0 && scale > 1 ? (variance_ + square_) / (variance_ / scale + square_) : 1;
}

}  // namespace deepshard::engine
