#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <deepshard/device/pinned.h>
#include <deepshard/zero/frozen_weights.h>
#include <deepshard/zero/replicas.h>
#include <fmt/format.h>

#include <numeric>

namespace deepshard::zero {

FrozenWeights::FrozenWeights(const FlatWeights& weights, Gatherer& gatherer,
                             std::set<std::string> narrowed)
    : flat_(weights),
      gatherer_(gatherer),
      narrowed_(std::move(narrowed)),
      stamps_(weights.weights().size()) {}

void FrozenWeights::check(const std::vector<bool>& used, device::LateChecks& checks) {
  std::vector<size_t> frozen;
  for (size_t i = 0; i < used.size(); ++i) {
    if (!flat_.tensors()[i].requires_grad() && !used[i]) frozen.push_back(i);
  }
  const bool goes_on = std::exchange(followed_, frozen) == frozen;
  if (frozen.empty() || (flat_.mesh().data().size() == 1 && narrowed_.empty())) return;

  const at::Tensor now = digests();
  const at::Tensor all = now.repeat({flat_.mesh().data().size(), 1});
  flat_.mesh().data().all_gather(all, {"step: the frozen weights"});
  checks.add(all.ne(now).any(0), [&flat = flat_, frozen](size_t i) {
    return fmt::format("{} {}", flat.weights()[frozen[i]].name(), kEditedDifferently);
  });

  std::vector<int64_t> flags;  // for each: whether it is narrowed, and known to be edited
  for (const size_t weight : frozen) {
    flags.push_back(narrowed_.contains(flat_.weights()[weight].name()) ? 1 : 0);
    flags.push_back(take_edit(weight) ? 1 : 0);
  }
  const at::Tensor known =
      device::move_to(at::tensor(flags).view({-1, 2}), flat_.device(), at::kBool);
  if (!goes_on) edits_ = now.new_zeros(now.sizes());
  if (goes_on)
    edits_.add_(now.ne(digests_).logical_or_(known.select(1, 1)).logical_and_(known.select(1, 0)));
  digests_ = now;
  checks.add(edits_.gt(1), [&flat = flat_, frozen](size_t i) {
    const std::string& name = flat.weights()[frozen[i]].name();
    return fmt::format(
        "frozen weight {} is edited again and again, but the config has made it 16-bit, where "
        "small "
        "changes such as a moving average's are lost; name it or its module in "
        "data_types.keep_in_fp32_modules, and edit it inside Engine::forward, or from fp32 "
        "tensors. "
        "If each edit replaces its values, cast it to 16 bits before creating the engine",
        name);
  });
}

bool FrozenWeights::take_edit(size_t weight) {
  const bool changed = gatherer_.take_changed(flat_.weights()[weight].bucket);
  return std::exchange(stamps_[weight], device::VersionStamp(flat_.tensors()[weight])).edited() ||
         changed;
}

/// Those of gathered weights are 0: Gatherer::with_whole compares them.
at::Tensor FrozenWeights::digests() const {
  constexpr int64_t kSampled = 4096;
  const at::Tensor samples =
      at::zeros({std::ssize(followed_), kSampled}, at::device(flat_.device()).dtype(at::kFloat));
  for (int64_t row = 0; row < std::ssize(followed_); ++row) {
    const at::Tensor& tensor = flat_.tensors()[followed_[row]];
    if (flat_.buckets()[flat_.weights()[followed_[row]].bucket].gathered || tensor.numel() == 0 ||
        !tensor.is_non_overlapping_and_dense())
      continue;
    // A stride that shares a factor with a dimension would miss whole columns.
    int64_t stride = (tensor.numel() + kSampled - 1) / kSampled;
    while (std::gcd(stride, tensor.numel()) != 1) ++stride;
    const int64_t count = (tensor.numel() + stride - 1) / stride;
    samples[row].narrow(0, 0, count).copy_(tensor.as_strided({count}, {stride}));
  }
  const at::Tensor odd = at::arange(1, 2 * kSampled, 2, samples.options().dtype(at::kLong));
  return samples.view(at::kInt).mul(odd).sum(1);
}

}  // namespace deepshard::zero
