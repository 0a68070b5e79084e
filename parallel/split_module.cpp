#include <ATen/ops/zeros.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/parallel/alike.h>
#include <deepshard/parallel/split_module.h>
#include <fmt/ranges.h>

namespace deepshard::parallel {
at::Tensor SplitModule::shard(const std::string& name, const at::Tensor& whole) const {
  const auto& [split, sizes] = record(name);
  if (whole.sizes() != sizes) {
    fail("the whole of {} has the shape [{}], not [{}]", name, fmt::join(sizes, ", "),
         fmt::join(whole.sizes(), ", "));
  }
  const int64_t dim = split.dim;
  const at::Tensor pieces =
      whole.detach().unflatten(dim, {split.pieces, sizes[dim] / split.pieces});
  const int64_t length = (pieces.size(dim + 1) + group_.size() - 1) / group_.size();
  const at::Tensor own =
      pieces.slice(dim + 1, group_.rank() * length, (group_.rank() + 1) * length);
  std::vector<int64_t> padded = own.sizes().vec();
  padded[dim + 1] = length;
  const at::Tensor result = at::zeros(padded, whole.options());
  result.narrow(dim + 1, 0, own.size(dim + 1)).copy_(own);
  return result.flatten(dim, dim + 1).variable_data();
}

const std::vector<int64_t>& SplitModule::whole_sizes(const std::string& name) const {
  return record(name).sizes;
}

at::Tensor SplitModule::register_split(const std::string& name, const at::Tensor& whole,
                                       Split split, bool requires_grad) {
  return register_parameter(name, declare(name, whole, split), requires_grad);
}

at::Tensor SplitModule::register_split_buffer(const std::string& name, const at::Tensor& whole,
                                              Split split) {
  return register_buffer(name, declare(name, whole, split));
}

void SplitModule::require_replicated(const at::Tensor& input) {
  if (group_.size() == 1) return;
  // Other samples would be mixed without a trace. Computed inputs show in the replicas' gradients.
  const bool is_sample = !at::GradMode::is_enabled() || !input.requires_grad();
  const bool compared = std::exchange(compared_[is_training() ? 1 : 0], true);
  if (is_sample || !compared) require_alike(input, group_, "the input of " + name());
}

at::Tensor SplitModule::declare(const std::string& name, const at::Tensor& whole, Split split) {
  if (split.dim < 0) split.dim += whole.dim();
  if (split.dim < 0 || split.dim >= whole.dim() || split.pieces < 1) {
    fail("cannot split {}: it has no such dimension, or the number of pieces is below 1", name);
  }
  const int64_t length = whole.size(split.dim);
  if (length % (split.pieces * (split.pad ? 1 : group_.size())) != 0) {
    fail(
        "cannot split {} [{}] among {} ranks: {} is not a multiple of {}; change the layer's size, "
        "or tensor_parallel.autotp_size",
        name, fmt::join(whole.sizes(), ", "), group_.size(), length, split.pieces * group_.size());
  }
  splits_[name] = {split, whole.sizes().vec()};
  return shard(name, whole);
}

const SplitModule::Record& SplitModule::record(const std::string& name) const {
  const auto found = splits_.find(name);
  if (found == splits_.end()) fail("{} is not a split tensor of {}", name, this->name());
  return found->second;
}

}  // namespace deepshard::parallel
