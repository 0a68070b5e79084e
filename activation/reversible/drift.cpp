#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <deepshard/activation/reversible/drift.h>
#include <deepshard/common/fail.h>
#include <deepshard/precision/fp8/linear_override.h>

#include <numeric>

namespace deepshard::reversible {

at::Tensor sample_of(const State& state) {
  constexpr int64_t kWanted = 128;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : state) {
    // A stride that shares a factor with a dimension would miss whole channels.
    int64_t stride = std::max<int64_t>(1, tensor.numel() / kWanted);
    while (tensor.numel() > 0 && std::gcd(stride, tensor.numel()) != 1) ++stride;
    parts.push_back(tensor.tensor_data().as_strided({tensor.numel() / stride}, {stride}));
  }
  return at::cat(parts).to(state_type(state[0].scalar_type()));
}

void ReconstructionError::note_result(const at::Tensor& result) {
  narrow_ = narrow_ || result.element_size() < 4 ||
            precision::LinearOverride::current() != nullptr ||
            at::autocast::is_autocast_enabled(result.device().type()) ||
            result.is_cuda();  // whose convolutions use TF32
}

void ReconstructionError::restart(const State& end) {
  size_ = sample_of(end).norm();
  *reported_ = worst_ = size_.new_zeros({});
  overflowed_ = worst_.ne(0);
  for (const at::Tensor& tensor : end)
    overflowed_.logical_or_(tensor.sum(state_type(tensor.scalar_type())).isfinite().logical_not_());
}

void ReconstructionError::measure(const at::Tensor& rebuilt, const at::Tensor& truth) {
  const at::Tensor exact = truth.to(state_type(truth.scalar_type()));
  const at::Tensor distance = rebuilt.sub(exact).norm();
  const at::Tensor size = exact.norm();
  overflowed_ = overflowed_.logical_or(size.isfinite().logical_not_());
  size_ = size.where(size.gt(0), size_);
  const at::Tensor error = distance.div(size_)
                               .nan_to_num(INFINITY, INFINITY)
                               .masked_fill_(overflowed_.logical_or(distance.eq(0)), 0);
  *reported_ = worst_ = worst_.maximum(error);
}

void ReconstructionError::check() const {
  const double limit = limit_.value_or(narrow_ ? 0.1 : 1e-3);
  const auto reason = [&](const std::string& amount) {
    return fmt::format(
        "a reversible sequence has rebuilt an input with a relative error {}above {}, so its "
        "gradients would be wrong; test each inverse with round_trip_error, or set keep_every or "
        "max_drift",
        amount, limit);
  };
  if (asserts_ && !worst_.is_cpu()) return asserts_->add(worst_.gt(limit).view(1), reason(""));
  if (const auto worst = worst_.item<double>(); worst > limit)
    fail("{}", reason(fmt::format("of {:.2g}, ", worst)));
}

}  // namespace deepshard::reversible
