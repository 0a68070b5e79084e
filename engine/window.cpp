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
/// whether their replicated gradients are alike, as far as the sums of squares show.
bool join_tensor_ranks(std::vector<double>& sums, const Group& group) {
  const size_t length = sums.size();
  std::vector<double> all(length * group.size());
  std::ranges::copy(sums, &all[length * group.rank()]);
  group.all_gather(view_of(all), {"step: the tensor group's totals"});
  std::copy_n(all.begin(), length, sums.begin());
  bool alike = true;
  for (size_t at = length; at < all.size(); ++at) {
    const size_t field = at % length;
    if (field >= Field::split || !std::isfinite(all[at])) {
      sums[field] += all[at];
    } else if (field == Field::divisor && all[at] != sums[field]) {
      fail<comm::SharedError>(
          "tensor-parallel ranks gave backward different counts; they need the same samples");
    } else if (field == Field::replicated) {
      alike = alike && all[at] == sums[field];
    }
  }
  return alike || !std::isfinite(sums[Field::replicated]);
}

/// Kernels that add in no fixed order would let the replicas drift, so all take rank 0's gradient.
/// A larger difference than rounding explains is an error.
void align_replicas(const zero::Gradients& gradients, const zero::FlatWeights& weights,
                    double squares) {
  const Mesh& mesh = weights.mesh();
  std::vector<double> changes{gradients.align_replicas(mesh.tensor())};
  mesh.world().all_reduce(view_of(changes), {"step: replicated gradients"});
  const int copies = (mesh.tensor().size() - 1) * (weights.sharded() ? 1 : mesh.data().size());
  const auto is_narrow = [](const at::Tensor& weight) { return weight.element_size() < 4; };
  const double tolerance = std::ranges::any_of(weights.tensors(), is_narrow) ? 2e-2 : 1e-3;
  if (changes[0] / copies <= tolerance * tolerance * squares) return;
  fail<comm::SharedError>(
      "tensor-parallel ranks disagree on the gradient of the weights that they all hold; give them "
      "the same samples and seed, by mesh.data().rank(), and pass a replicated weight that meets "
      "split activations through parallel::share");
}

}  // namespace

void Window::check(std::optional<int64_t> count) const {
  if (count && *count < 0) fail("backward: the count is {}, but must be 0 or more", *count);
  if (!is_empty() && count.has_value() != count_.has_value()) fail("{}", kAllOrNone);
}

void Window::start(double loss_factor, bool through_fp16, std::optional<int64_t> count,
                   const Mesh& mesh) {
  loss_factor_ = loss_factor;
  if (!through_fp16) return;
  const auto counts =
      comm::gather_numbers(mesh.world(), std::array{count.value_or(1)}, "backward: the counts");
  // A power of two changes no rounding.
  unit_ = static_cast<double>(
      std::bit_ceil(static_cast<uint64_t>(std::ranges::max(counts) * mesh.data().size())));
}

device::BackwardPass::Factors Window::add_loss(const at::Tensor& loss,
                                               std::optional<int64_t> count) {
  open_ = true;
  if (count) count_ = count_.value_or(0) + *count;
  if (count != 0) losses_.emplace_back(loss.detach().clone(), count.value_or(1));
  return {loss_factor_, static_cast<double>(count.value_or(1)) / unit_};
}

double Window::divisor_so_far(const Group& data) const {
  std::vector<double> count{static_cast<double>(count_.value_or(micro_batches_ + (open_ ? 1 : 0)))};
  data.all_reduce(view_of(count), {"gradient: the counts"});
  return count[0] * loss_factor_ / unit_;
}

void Window::end_micro_batch() {
  if (!open_) fail("step was called with no backward since the last one; call backward first");
  open_ = false;
  ++micro_batches_;
}

Totals Window::close(zero::Gradients& gradients, const zero::FlatWeights& weights, bool edited) {
  const Mesh& mesh = weights.mesh();
  std::vector<double> sums(Field::first_flag + weights.weights().size());
  const zero::Gradients::Squares squares = gradients.finish();
  sums[Field::replicated] = squares.replicated;
  sums[Field::split] = squares.split;
  sums[Field::divisor] = static_cast<double>(count_.value_or(micro_batches_));
  for (const auto& [value, scale] : losses_) sums[Field::loss] += value.item<double>() * scale;
  sums[Field::counted] = count_ ? 1 : 0;
  sums[Field::edited] = edited ? 1 : 0;
  for (size_t i = 0; i < weights.weights().size(); ++i)
    sums[Field::first_flag + i] = gradients.used(i) ? 1 : 0;
  mesh.data().all_reduce(view_of(sums),
                         {fmt::format("step: the totals of {} micro-batches", micro_batches_)});
  const double unit = unit_ / loss_factor_;
  *this = {};

  if (mesh.tensor().size() > 1 && !join_tensor_ranks(sums, mesh.tensor()))
    align_replicas(gradients, weights, sums[Field::replicated]);
  if (sums[Field::counted] != 0 && sums[Field::counted] != mesh.data().size())
    fail<comm::SharedError>("{}", kAllOrNone);
  const double share = sums[Field::divisor] == 0 ? 0 : 1 / sums[Field::divisor];
  return {sums[Field::divisor],
          sums[Field::divisor] / unit,
          sums[Field::loss] * share,
          std::sqrt(sums[Field::replicated] + sums[Field::split]) * unit * share,
          std::vector<bool>(sums.begin() + Field::first_flag, sums.end()),
          sums[Field::edited] != 0};
}

}  // namespace deepshard::engine
