#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/zero/params/frozen_params.h>
#include <deepshard/zero/params/replicas.h>
#include <fmt/format.h>

#include <numeric>

namespace deepshard::zero {

FrozenParams::FrozenParams(const FlatParams& params, ParamGatherer& gatherer,
                           std::set<std::string> narrowed)
    : flat_(params),
      gatherer_(gatherer),
      narrowed_(std::move(narrowed)),
      stamps_(params.params().size()),
      has_trained_(stamps_.size()),
      digests_(at::zeros({std::ssize(stamps_)}, at::device(params.device()).dtype(at::kLong))),
      edits_(digests_.clone()) {}

void FrozenParams::check(const std::vector<bool>& used, device::DeferredAsserts& checks) {
  std::vector<size_t> frozen;
  for (size_t i = 0; i < used.size(); ++i) {
    if (used[i]) has_trained_[i] = true;
    // A parameter may get no gradient without being frozen, as in a teacher model.
    const bool never_trained = !has_trained_[i] && narrowed_.contains(flat_.params()[i].name());
    if (!used[i] && (never_trained || !flat_.tensors()[i].requires_grad())) frozen.push_back(i);
  }
  const std::vector<size_t> before = std::exchange(tracked_params_, frozen);
  if (frozen.empty() || (flat_.mesh().data_and_sequence().size() == 1 && narrowed_.empty())) return;

  const at::Tensor now = digests();
  const at::Tensor all = now.repeat({flat_.mesh().data_and_sequence().size(), 1});
  flat_.mesh().data_and_sequence().all_gather(all, {"step: the frozen parameters"});
  const at::Tensor differs = all.ne(now);
  // Only every so many ranks have the same experts.
  const Group& experts = flat_.mesh().expert();
  for (int64_t i = 0; experts.size() > 1 && i < std::ssize(frozen); ++i) {
    if (!flat_.placement_of(frozen[i]).is_expert_parallel()) continue;
    const at::Tensor by_part = differs.select(1, i).unflatten(0, {-1, experts.size()});
    by_part.copy_(by_part.narrow(1, experts.rank(), 1).clone());
  }
  checks.add(differs.any(0), [&flat = flat_, frozen](size_t i) {
    return fmt::format("{} {}", flat.params()[frozen[i]].name(), kEditedDifferently);
  });

  std::vector<int64_t> facts;
  for (const size_t param : frozen) {
    const bool is_narrowed = narrowed_.contains(flat_.params()[param].name());
    const bool is_edited = take_edit(param);
    facts.insert(facts.end(), {static_cast<int64_t>(param),
                               is_narrowed && std::ranges::binary_search(before, param) ? 1 : 0,
                               is_edited ? 1 : 0});
  }
  const at::Tensor columns =
      device::move_to(at::tensor(facts).view({-1, 3}), flat_.device(), at::kLong).t().contiguous();
  const at::Tensor indices = columns[0];
  const at::Tensor edited = now.ne(digests_.index_select(0, indices)).logical_or(columns[2]);
  const at::Tensor edits = edits_.index_select(0, indices).add(edited).mul(columns[1]);
  digests_.index_copy_(0, indices, now);
  edits_.index_copy_(0, indices, edits);
  checks.add(edits.gt(1), [&flat = flat_, frozen](size_t i) {
    const std::string& name = flat.params()[frozen[i]].name();
    return fmt::format(
        "parameter {} is not trained, and is edited again and again. The config has made it "
        "16-bit, where small changes such as a moving average's are lost; name it or its module in "
        "data_types.keep_in_fp32_modules, and edit it inside Engine::forward, or from fp32 "
        "tensors. If the edits only copy new values in, you may cast it to 16 bits before creating "
        "the engine",
        name);
  });
}

bool FrozenParams::take_edit(size_t param) {
  const bool changed = gatherer_.take_changed(flat_.params()[param].bucket);
  const at::Tensor& tensor = flat_.tensors()[param];
  const bool stamped = std::exchange(stamps_[param], torch_ext::VersionStamp(tensor)).edited();
  // Code that clamps all trainable parameters marks the unused ones too, but leaves their values.
  return changed || (stamped && !tensor.requires_grad());
}

/// Returns a digest of each tracked parameter. It is 0 for one that stage 3 gathers, because
/// ParamGatherer::with_full compares those.
at::Tensor FrozenParams::digests() const {
  constexpr int64_t kSampled = 4096;
  const at::Tensor samples = at::zeros({std::ssize(tracked_params_), kSampled},
                                       at::device(flat_.device()).dtype(at::kFloat));
  for (int64_t row = 0; row < std::ssize(tracked_params_); ++row) {
    const at::Tensor& tensor = flat_.tensors()[tracked_params_[row]];
    if (flat_.buckets()[flat_.params()[tracked_params_[row]].bucket].gathered ||
        tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense())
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
