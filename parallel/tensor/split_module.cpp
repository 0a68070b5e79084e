#include <ATen/ops/empty.h>
#include <deepshard/common/fail.h>
#include <deepshard/parallel/tensor/deferred_shard.h>
#include <deepshard/parallel/tensor/replication_check.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <deepshard/zero/params/sharded_init.h>
#include <fmt/ranges.h>

namespace deepshard::parallel {
at::Tensor SplitModule::shard(const std::string& name, const at::Tensor& full) const {
  const std::vector<int64_t>& sizes = full_sizes(name);
  if (full.sizes() != sizes) {
    fail("the full tensor {} has the shape [{}], not [{}]", name, fmt::join(sizes, ", "),
         fmt::join(full.sizes(), ", "));
  }
  return split_shape(name).cut(full, group_.rank(), group_.size());
}

const std::vector<int64_t>& SplitModule::full_sizes(const std::string& name) const {
  return split_shape(name).sizes;
}

at::Tensor SplitModule::register_split(const std::string& name, const at::Tensor& full, Split split,
                                       bool requires_grad) {
  return register_parameter(name, declare(name, full, std::move(split)), requires_grad);
}

at::Tensor SplitModule::register_split_buffer(const std::string& name, const at::Tensor& full,
                                              Split split) {
  return register_buffer(name, declare(name, full, std::move(split)));
}

void SplitModule::require_replicated(const at::Tensor& input) {
  if (group_.size() == 1) return;
  // Different samples would be mixed silently, so they are always compared. Computed inputs that
  // differ show up in the gradients of replicated parameters.
  const bool is_sample = !at::GradMode::is_enabled() || !input.requires_grad();
  const bool compared = std::exchange(compared_[is_training() ? 1 : 0], true);
  if (is_sample || !compared) require_equal_across_ranks(input, group_, "the input of " + name());
}

at::Tensor SplitModule::declare(const std::string& name, const at::Tensor& full, Split split) {
  if (split.dim < 0) split.dim += full.dim();
  if (split.dim < 0 || split.dim >= full.dim() || split.pieces < 1) {
    fail("cannot split {}: it has no such dimension, or the number of pieces is below 1", name);
  }
  const int64_t length = full.size(split.dim);
  if (length % (split.pieces * (split.pad ? 1 : group_.size())) != 0) {
    fail(
        "cannot split {} [{}] among {} ranks: {} is not a multiple of {}; change the layer's size, "
        "or tensor_parallel.autotp_size",
        name, fmt::join(full.sizes(), ", "), group_.size(), length, split.pieces * group_.size());
  }
  const auto fits = [&](int64_t section) { return section > 0 && section % group_.size() == 0; };
  if (!split.sections.empty() &&
      (c10::sum_integers(split.sections) != length || !std::ranges::all_of(split.sections, fits))) {
    fail(
        "cannot split {} among {} ranks: they must divide its sections [{}], which must add up to "
        "{}",
        name, group_.size(), fmt::join(split.sections, ", "), length);
  }
  splits_[name] = {split, full.sizes().vec()};
  const auto deferred = zero::ShardedInit::deferred_values(full);
  if (!deferred || !can_defer(splits_[name]) || !full.is_cpu()) return shard(name, full);
  const ShardSpec& spec = splits_[name];
  at::Tensor local = at::empty(spec.shard_sizes(group_.size()), full.options());
  zero::ShardedInit::set_values(local,
                                deferred_shard(*deferred, spec, group_.rank(), group_.size()));
  return local;
}

const ShardSpec& SplitModule::split_shape(const std::string& name) const {
  const auto found = splits_.find(name);
  if (found == splits_.end()) fail("{} is not a split tensor of {}", name, this->name());
  return found->second;
}

}  // namespace deepshard::parallel
