#include <ATen/ops/from_blob.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/engine/window.h>

#include <cmath>

namespace deepshard::engine {
namespace {

constexpr std::string_view kAllOrNone =
    "backward was given a count for some losses of an update and not for others; give one in every "
    "call on every rank, or in none";

}  // namespace

void Window::check(std::optional<int64_t> count) const {
  if (count && *count < 0) fail("backward: the count is {}, but must be 0 or more", *count);
  if ((open_ || micro_batches_ > 0) && count.has_value() != count_.has_value())
    fail("{}", kAllOrNone);
}

void Window::add_loss(const at::Tensor& loss, std::optional<int64_t> count) {
  open_ = true;
  if (count) count_ = count_.value_or(0) + *count;
  if (loss.defined()) losses_.emplace_back(loss.detach().clone(), count.value_or(1));
}

void Window::end_micro_batch() {
  if (!open_) fail("step was called with no backward since the last one; call backward first");
  open_ = false;
  ++micro_batches_;
}

Totals Window::close(zero::Gradients& gradients, size_t weights, const Group& group) {
  enum Field { squares, divisor, loss, counted, first_flag };
  std::vector<double> sums(first_flag + weights);
  sums[squares] = gradients.finish();
  sums[divisor] = static_cast<double>(count_.value_or(micro_batches_));
  for (const auto& [value, scale] : losses_) sums[loss] += value.item<double>() * scale;
  sums[counted] = count_ ? 1 : 0;
  for (size_t i = 0; i < weights; ++i) sums[first_flag + i] = gradients.used(i) ? 1 : 0;
  group.all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble),
                   {fmt::format("step: the totals of {} micro-batches", micro_batches_)});
  *this = {};

  if (sums[counted] != 0 && sums[counted] != group.size())
    fail<comm::SharedError>("{}", kAllOrNone);
  const double share = sums[divisor] == 0 ? 0 : 1 / sums[divisor];
  return {sums[divisor], sums[loss] * share, std::sqrt(sums[squares]) * share,
          std::vector<bool>(sums.begin() + first_flag, sums.end())};
}

}  // namespace deepshard::engine
