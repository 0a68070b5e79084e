#include <ATen/ops/zeros_like.h>
#include <deepshard/launcher/commands/sampling.h>

namespace deepshard::launcher {

at::Tensor token_probabilities(const at::Tensor& logits, const GenerateArguments& arguments) {
  const bool greedy = arguments.temperature == 0;
  const auto [sorted, order] =
      logits.to(at::kCPU, at::kDouble).sort(/*stable=*/true, 0, /*descending=*/true);
  const int64_t most = greedy ? 1 : arguments.top_k > 0 ? arguments.top_k : logits.numel();
  at::Tensor probabilities =
      sorted.slice(0, 0, most).sub(sorted[0]).div(greedy ? 1 : arguments.temperature).softmax(0);
  // The token with which the sum reaches top_p is included.
  const int64_t kept = arguments.top_p < 1
                           ? 1 + probabilities.cumsum(0).lt(arguments.top_p).sum().item<int64_t>()
                           : most;
  probabilities = probabilities.slice(0, 0, kept);
  return at::zeros_like(sorted).scatter_(0, order.slice(0, 0, probabilities.numel()),
                                         probabilities.div(probabilities.sum()));
}

}  // namespace deepshard::launcher
