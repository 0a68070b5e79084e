#include <ATen/ops/from_blob.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/engine/window.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace deepshard::engine {
namespace {

constexpr std::string_view kAllOrNone =
    "backward was given a count for some losses of an update and not for others; give one in every "
    "call on every rank, or in none";

struct Field {
  enum : size_t { replicated, divisor, loss, counted, split, edited, first_flag };
};

at::Tensor view_of(std::vector<double>& numbers) {
  return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble);
}

/// Adds up what the ranks hold a part of, and takes from rank 0 what they should agree on. Returns
/// whether they agree exactly; throws if they are further apart than rounding explains.
bool join_tensor_ranks(std::vector<double>& sums, const Group& group, double tolerance) {
  const size_t length = sums.size();
  std::vector<double> all(length * group.size());
  std::ranges::copy(sums, &all[length * group.rank()]);
  group.all_gather(view_of(all), {"step: the tensor group's totals"});
  std::copy_n(all.begin(), length, sums.begin());
  bool exact = true;
  for (size_t at = length; at < all.size(); ++at) {
    const size_t field = at % length;
    if (field >= Field::split || !std::isfinite(all[at])) {
      sums[field] += all[at];
    } else if (std::abs(all[at] - sums[field]) > tolerance * std::abs(sums[field]) &&
               field != Field::loss) {
      fail<comm::SharedError>(
          "tensor-parallel ranks disagree on the gradient of the weights that they all hold; give "
          "them "
          "the same samples, counts and seed, by mesh.data().rank(), and pass a replicated weight "
          "that "
          "meets split activations through parallel::share");
    } else if (field == Field::replicated) {
      exact = exact && all[at] == sums[field];
    }
  }
  return exact;
}

}  // namespace

void Window::check(std::optional<int64_t> count) const {
  if (count && *count < 0) fail("backward: the count is {}, but must be 0 or more", *count);
  if ((open_ || micro_batches_ > 0) && count.has_value() != count_.has_value())
    fail("{}", kAllOrNone);
}

double Window::add_loss(const at::Tensor& loss, std::optional<int64_t> count, bool narrow_range,
                        const Group& group) {
  if (narrow_range && !open_ && micro_batches_ == 0) {
    const auto counts =
        comm::gather_numbers(group, std::array{count.value_or(1)}, "backward: the counts");
    unit_ = static_cast<double>(std::bit_ceil(static_cast<uint64_t>(std::ranges::max(counts))));
  }
  open_ = true;
  if (count) count_ = count_.value_or(0) + *count;
  if (loss.defined()) losses_.emplace_back(loss.detach().clone(), count.value_or(1));
  return static_cast<double>(count.value_or(1)) / unit_;
}

void Window::end_micro_batch() {
  if (!open_) fail("step was called with no backward since the last one; call backward first");
  open_ = false;
  ++micro_batches_;
}

Totals Window::close(zero::Gradients& gradients, const zero::FlatWeights& weights,
                     const Mesh& mesh) {
  std::vector<double> sums(Field::first_flag + weights.weights().size());
  const zero::Gradients::Squares squares = gradients.finish();
  sums[Field::replicated] = squares.replicated;
  sums[Field::split] = squares.split;
  sums[Field::divisor] = static_cast<double>(count_.value_or(micro_batches_));
  for (const auto& [value, scale] : losses_) sums[Field::loss] += value.item<double>() * scale;
  sums[Field::counted] = count_ ? 1 : 0;
  sums[Field::edited] = weights.any_edited() ? 1 : 0;
  for (size_t i = 0; i < weights.weights().size(); ++i)
    sums[Field::first_flag + i] = gradients.used(i) ? 1 : 0;
  mesh.data().all_reduce(view_of(sums),
                         {fmt::format("step: the totals of {} micro-batches", micro_batches_)});
  const double unit = std::exchange(*this, {}).unit_;

  if (mesh.tensor().size() > 1) {
    const auto is_narrow = [](const at::Tensor& weight) { return weight.element_size() < 4; };
    const double tolerance = std::ranges::any_of(weights.tensors(), is_narrow) ? 1e-2 : 1e-4;
    // Kernels that add in no fixed order would otherwise let the replicas drift.
    if (!join_tensor_ranks(sums, mesh.tensor(), tolerance)) gradients.align_replicas(mesh.tensor());
  }
  if (sums[Field::counted] != 0 && sums[Field::counted] != mesh.data().size())
    fail<comm::SharedError>("{}", kAllOrNone);
  const double share = sums[Field::divisor] == 0 ? 0 : 1 / sums[Field::divisor];
  return {sums[Field::divisor] / unit, sums[Field::loss] * share,
          std::sqrt(sums[Field::replicated] + sums[Field::split]) * unit * share,
          std::vector<bool>(sums.begin() + Field::first_flag, sums.end()),
          sums[Field::edited] != 0};
}

}  // namespace deepshard::engine
