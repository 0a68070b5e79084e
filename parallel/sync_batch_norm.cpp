#include <ATen/ops/stack.h>
#include <ATen/ops/var_mean.h>
#include <deepshard/common/fail.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/sync_batch_norm.h>
#include <deepshard/precision/casts.h>

namespace deepshard::parallel {
namespace {

/// Returns the count, the sum and the sum of squares of each channel over all ranks. They are
/// doubles, so that the variance stays accurate when the mean is large.
at::Tensor channel_sums(const at::Tensor& input, const Group& data) {
  std::vector<int64_t> reduced_dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) reduced_dims.push_back(dim);
  if (input.numel() == 0)
    return sum_without_samples(input.sum(reduced_dims, false, at::kDouble).repeat({3, 1}), data);
  const auto [variance, narrow_mean] = at::var_mean(input, reduced_dims, /*unbiased=*/false);
  const at::Tensor mean = narrow_mean.to(at::kDouble);
  const at::Tensor local =
      at::stack({mean.new_ones(mean.sizes()), mean, mean.square().add(variance)});
  return sum(local.mul(input.numel() / input.size(1)), data);
}

}  // namespace

at::Tensor sync_batch_norm(const precision::BatchNormCall& call, const Group& data) {
  if (call.input.dim() < 2) fail("BatchNorm needs an input of [samples, channels, ...]");
  const at::Tensor input = call.input.to(precision::master_type(call.input.scalar_type()));
  const at::Tensor sums = channel_sums(input, data);
  const at::Tensor count = sums[0].detach();
  const at::Tensor mean = sums[1].div(count.clamp_min(1));
  const at::Tensor variance = sums[2].div(count.clamp_min(1)).sub(mean.square()).clamp_min(0);

  const auto update_running = [&](const at::Tensor& running, const at::Tensor& seen) {
    const at::NoGradGuard no_grad;
    // As in LibTorch, the statistics change without a new version.
    if (running.defined())
      running.variable_data().lerp_(seen.to(running.dtype()).where(count.gt(1), running),
                                    call.momentum);
  };
  update_running(call.running_mean, mean);
  update_running(call.running_var, variance.detach().mul(count).div(count.sub(1)));

  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  const auto by_channel = [&](const at::Tensor& values) {
    return values.to(input.dtype()).view(shape);
  };
  at::Tensor scale = variance.add(call.eps).rsqrt();
  if (call.weight.defined()) scale = scale.mul(call.weight);
  at::Tensor result = input.sub(by_channel(mean)).mul(by_channel(scale));
  if (call.bias.defined()) result = result.add(by_channel(call.bias));
  return result.to(call.input.dtype());
}

}  // namespace deepshard::parallel
