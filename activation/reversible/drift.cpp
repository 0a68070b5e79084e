#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <deepshard/activation/reversible/drift.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/linears.h>

namespace deepshard::reversible {

at::Tensor sample_of(const Streams& streams) {
  constexpr int64_t kWanted = 128;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& stream : streams) {
    const int64_t stride = stream.numel() / kWanted | 1;  // an even one might stay in one channel
    parts.push_back(stream.tensor_data().as_strided({stream.numel() / stride}, {stride}));
  }
  return at::cat(parts).to(stream_type(streams[0].scalar_type()));
}

void DriftGauge::note_result(const at::Tensor& result) {
  narrow_ = narrow_ || result.element_size() < 4 || device::LinearScope::current() ||
            at::autocast::is_autocast_enabled(result.device().type()) ||
            result.is_cuda();  // whose convolutions use TF32
}

void DriftGauge::measure(const Streams& rebuilt, const at::Tensor& sample) {
  const at::Tensor error =
      sample_of(rebuilt).sub(sample).norm().div(sample.norm()).nan_to_num(0, 0);
  *shown_ = worst_ = worst_.defined() ? worst_.maximum(error) : error;
}

void DriftGauge::check() const {
  if (!worst_.defined()) return;
  const double limit = limit_.value_or(narrow_ ? 0.1 : 1e-3);
  const auto reason = [&] {
    return fmt::format(
        "a reversible sequence has rebuilt an input with a relative error above {}, so its "
        "gradients would be wrong; "
        "test each inverse with round_trip_error, or set keep_every or max_drift",
        limit);
  };
  if (late_ && !worst_.is_cpu()) return late_->add(worst_.gt(limit).view(1), reason());
  if (worst_.item<double>() > limit) fail("{}", reason());
}

}  // namespace deepshard::reversible
