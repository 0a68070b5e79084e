#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/var_mean.h>
#include <deepshard/parallel/pipeline/deferred_norm.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/identity.h>

namespace deepshard::pipeline {

DeferredNorms::DeferredNorms(const torch::nn::Module& model) {
  for (const auto& module : model.modules(false)) {
    const auto buffers = module->named_buffers(false);
    const at::Tensor* mean = buffers.find("running_mean");
    const at::Tensor* counter = buffers.find("num_batches_tracked");
    if (mean != nullptr && counter != nullptr && counter->defined())
      counters_[torch_ext::tensor_id(*mean)] = *counter;
  }
}

void DeferredNorms::dispatch(torch_ext::OperatorCall& call) {
  if (torch_ext::name_of(call.op()).find("batch_norm") == std::string::npos ||
      call.number("training") != 1)
    return call.run();
  at::Tensor input;
  std::vector<at::Tensor> running;
  call.for_each_input([&](const at::Tensor& tensor, bool written) {
    if (!input.defined()) input = tensor;
    if (written) running.push_back(tensor);
  });
  if (running.size() != 2) return call.run();

  Norm& norm = norms_[torch_ext::tensor_id(running[0])];
  if (norm.buffers.empty()) {
    order_.push_back(torch_ext::tensor_id(running[0]));
    // The module has just counted this micro-batch, which stands for the whole batch.
    if (const auto found = counters_.find(torch_ext::tensor_id(running[0]));
        found != counters_.end())
      running.push_back(found->second);
    for (const at::Tensor& buffer : running) norm.buffers.emplace_back(buffer, buffer.clone());
    norm.momentum = call.number("momentum").value_or(0);
    norm.sum = norm.squares = running[0].new_zeros(running[0].sizes(), at::kDouble);
  }
  call.run();
  if (!counts_ || input.numel() == 0) return;

  std::vector<int64_t> reduced_dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) reduced_dims.push_back(dim);
  const auto [variance, narrow_mean] =
      at::var_mean(input.detach().to(precision::master_type(input.scalar_type())), reduced_dims,
                   /*unbiased=*/false);
  const at::Tensor mean = narrow_mean.to(at::kDouble);
  const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  norm.count += count;
  norm.sum = norm.sum + mean * count;
  norm.squares = norm.squares + (mean.square() + variance) * count;
}

void DeferredNorms::commit(const Group& ranks) {
  const at::NoGradGuard no_grad;
  for (const void* key : std::exchange(order_, {})) {
    const Norm norm = std::move(norms_.extract(key).mapped());
    const at::Tensor totals =
        at::stack({at::full_like(norm.sum, norm.count), norm.sum, norm.squares});
    ranks.all_reduce(totals, {"BatchNorm's deferred statistics"});
    const at::Tensor count = totals[0];
    const at::Tensor mean = totals[1] / count;
    const std::array seen{mean, (totals[2] - totals[1] * mean) / (count - 1)};
    for (size_t i = 0; i < norm.buffers.size(); ++i) {
      const auto& [buffer, former] = norm.buffers[i];
      buffer.copy_(
          i < seen.size()
              ? (former * (1 - norm.momentum) + seen[i] * norm.momentum).where(count.gt(0), former)
              : former);
    }
  }
}

}  // namespace deepshard::pipeline
