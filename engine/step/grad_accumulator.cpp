#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/step/grad_accumulator.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace deepshard::engine {
namespace {

constexpr std::string_view kAllOrNone =
    "backward was given a count for some losses of a step and not for others; give one in every "
    "call on every rank, or in none";

struct Field {
  enum : size_t { divisor, counted, edited, first_flag };
};

struct Stat {
  enum : int64_t { loss, replicated, split, faults };
};

at::Tensor view_of(std::vector<double>& numbers) {
  return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble);
}

/// Adds up the host's totals over the data group. The parameters' flags travel as bits, which keeps
/// the messages small among many ranks.
void join_data_ranks(std::vector<double>& sums, const Group& group, const std::string& label) {
  constexpr size_t kBits = 63;
  const std::span flags = std::span(sums).subspan(Field::first_flag);
  std::vector<int64_t> mine(sums.begin(), sums.begin() + Field::first_flag);
  mine.resize(Field::first_flag + flags.size() / kBits + 1);
  for (size_t i = 0; i < flags.size(); ++i)
    mine[Field::first_flag + i / kBits] |= static_cast<int64_t>(flags[i]) << i % kBits;
  const std::vector<int64_t> all = comm::gather_numbers(group, mine, label);
  std::vector<int64_t> joined(mine.size());
  for (size_t at = 0; at < all.size(); ++at) {
    int64_t& total = joined[at % mine.size()];
    total = at % mine.size() < Field::first_flag ? total + all[at] : total | all[at];
  }
  std::copy_n(joined.begin(), Field::first_flag, sums.begin());
  for (size_t i = 0; i < flags.size(); ++i)
    flags[i] = static_cast<double>(joined[Field::first_flag + i / kBits] >> i % kBits & 1);
}

/// The ranks of a sequence group pass gradients to each other, so their losses must weigh the same.
void require_same_counts(uint64_t digest, const Mesh& mesh) {
  const std::vector<int64_t> all = comm::gather_numbers(
      mesh.world(), std::array{static_cast<int64_t>(digest)}, "step: the sequence groups' counts");
  const auto apart = static_cast<size_t>(mesh.tensor().size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const size_t place_in_group = rank / apart % mesh.sequence().size();
    if (all[rank] != all[rank - place_in_group * apart])
      fail<comm::AllRanksError>(
          "sequence-parallel ranks gave backward different counts; each must pass the loss and the "
          "count of the whole micro-batch, so add up their parts with parallel::sum");
  }
}

/// Combines the host's totals over a tensor group. It adds up the flags, and takes from rank 0 what
/// the ranks should agree on.
void join_tensor_ranks(std::vector<double>& sums, const Group& group) {
  const size_t length = sums.size();
  std::vector<double> all(length * group.size());
  std::ranges::copy(sums, &all[length * group.rank()]);
  group.all_gather(view_of(all), {"step: the tensor group's totals"});
  std::copy_n(all.begin(), length, sums.begin());
  for (size_t at = length; at < all.size(); ++at) {
    const size_t field = at % length;
    if (field >= Field::edited) {
      sums[field] += all[at];
    } else if (field == Field::divisor && all[at] != sums[field]) {
      fail<comm::AllRanksError>(
          "tensor-parallel ranks gave backward different counts; they need the same samples");
    }
  }
}

/// Combines the device's statistics over a tensor group. It takes the loss and the replicated
/// squares from rank 0, and adds up the rest, but an overflow on any rank counts. Returns whether
/// the replicated gradients are known to be equal, as far as the sums of squares show.
bool join_tensor_ranks(const at::Tensor& stats, const Group& group) {
  const at::Tensor all = stats.repeat({group.size(), 1});
  group.all_gather(all, {"step: the tensor group's statistics"});
  const at::Tensor shared = all.slice(1, 0, Stat::split);
  const at::Tensor others = shared.slice(0, 1);
  const bool alike =
      all.is_cpu() && (others.eq(shared[0]).select(1, Stat::replicated).all().item<bool>());
  others.masked_fill_(others.isfinite(), 0);
  stats.copy_(all.sum(0));
  return alike;
}

/// Kernels that add in no fixed order would let the replicas drift, so all take rank 0's gradient.
/// Returns whether they differed by more than rounding explains.
at::Tensor align_replicas(const zero::GradReducer& gradients, const zero::FlatParams& params,
                          const at::Tensor& squares) {
  const Mesh& mesh = params.mesh();
  const at::Tensor changes = gradients.buckets().align_replicas(mesh.tensor());
  for (const MeshAxis axis : kMeshAxes)
    mesh[axis].all_reduce(changes, {"step: replicated gradients"});
  const int copies = (mesh.tensor().size() - 1) *
                     (params.sharded() ? mesh.replica() : mesh.data_and_sequence()).size();
  const auto is_narrow = [](const at::Tensor& param) { return param.element_size() < 4; };
  const double tolerance = std::ranges::any_of(params.tensors(), is_narrow) ? 2e-2 : 1e-3;
  return changes.gt(squares.mul(copies * tolerance * tolerance));
}

}  // namespace

DeviceStats measure(const HostStats& totals, const zero::GradReducer& gradients,
                    const zero::FlatParams& params, device::DeferredAsserts& checks) {
  const Mesh& mesh = params.mesh();
  std::vector<device::DeferredAsserts::Check> local_checks = checks.take();
  const at::Tensor faults = totals.local_loss.new_zeros({1});
  for (const device::DeferredAsserts::Check& check : local_checks) faults.add_(check.failed.any());
  const at::Tensor stats =
      at::cat({totals.local_loss.view(1), gradients.buckets().squares(), faults});
  for (const Group* group : {&mesh.data_and_sequence(), &mesh.pipeline()})
    group->all_reduce(stats, {"step: the loss and the norm"});
  if (mesh.tensor().size() > 1 && !join_tensor_ranks(stats, mesh.tensor())) {
    const at::Tensor failed = align_replicas(gradients, params, stats[Stat::replicated]);
    stats[Stat::faults].add_(failed);
    local_checks.push_back(
        {failed.view(1), [](size_t) {
           return "tensor-parallel ranks disagree on the gradient of the parameters that they all "
                  "hold; give them the same samples and seed, by mesh.data().rank(), and pass a "
                  "replicated parameter that is used with split activations through "
                  "parallel::share";
         }});
  }
  return {stats[Stat::loss], stats[Stat::replicated].add(stats[Stat::split]), stats[Stat::faults],
          std::move(local_checks)};
}

void GradAccumulator::check(const BackwardOptions& options) const {
  const std::optional<int64_t> count = options.count;
  if (count && !options.scale_wrt_gas) fail("backward takes a count only if scale_wrt_gas is true");
  if (!is_empty() && options.scale_wrt_gas != is_mean_)
    fail("scale_wrt_gas must be the same in every backward of an optimizer step");
  if (count && *count < 0) fail("backward: the count is {}, but must be 0 or more", *count);
  if (!is_empty() && count.has_value() != count_.has_value()) fail("{}", kAllOrNone);
}

void GradAccumulator::start(double loss_factor, bool through_fp16, const BackwardOptions& options,
                            const Mesh& mesh) {
  loss_factor_ = loss_factor;
  is_mean_ = options.scale_wrt_gas;
  if (!through_fp16) return;
  const auto counts = comm::gather_numbers(mesh.stage(), std::array{options.count.value_or(1)},
                                           "backward: the counts");
  // A power of two changes no rounding.
  unit_ = static_cast<double>(std::bit_ceil(
      static_cast<uint64_t>(std::ranges::max(counts) * mesh.data_and_sequence().size())));
}

torch_ext::BackwardPass::Factors GradAccumulator::add_loss(const at::Tensor& loss,
                                                           std::optional<int64_t> count) {
  open_ = true;
  digest_of_counts_ = mix(digest_of_counts_, count.value_or(1));
  if (count) count_ = count_.value_or(0) + *count;
  if (count != 0) ++passes_;
  if (count != 0 && loss.defined()) losses_.emplace_back(loss.detach().clone(), count.value_or(1));
  return {loss_factor_, static_cast<double>(count.value_or(1)) / unit_};
}

int64_t GradAccumulator::local_count() const {
  return is_mean_ ? count_.value_or(micro_batches_ + (open_ ? 1 : 0)) : 1;
}

double GradAccumulator::divisor_so_far(const Group& data) const {
  std::vector<double> count{static_cast<double>(local_count())};
  data.all_reduce(view_of(count), {"gradient: the counts"});
  return count[0] * loss_factor_ / unit_;
}

void GradAccumulator::end_micro_batch() {
  if (!open_) fail("step was called with no backward since the last one; call backward first");
  open_ = false;
  ++micro_batches_;
}

HostStats GradAccumulator::reduce(ShardedModel& model) {
  zero::GradReducer& gradients = model.gradients();
  const zero::FlatParams& params = model.params();
  model.gatherer().end_cycle();
  const bool edited = model.changes().inspect(model.view());
  const Mesh& mesh = params.mesh();
  std::vector<double> sums(Field::first_flag + params.params().size());
  gradients.finish();
  gradients.join_stages();
  const at::Tensor loss = at::zeros({}, at::device(params.device()).dtype(at::kDouble));
  for (const auto& [value, scale] : losses_)
    loss.add_(device::move_to(value, loss.device(), at::kDouble).reshape({}).mul(scale));
  sums[Field::divisor] = static_cast<double>(local_count());
  sums[Field::counted] = count_ ? 1 : 0;
  sums[Field::edited] = edited ? 1 : 0;
  for (size_t i = 0; i < params.params().size(); ++i)
    sums[Field::first_flag + i] = gradients.used(i) ? 1 : 0;
  join_data_ranks(sums, mesh.data_and_sequence(),
                  fmt::format("step: the totals of {} micro-batches", micro_batches_));
  if (mesh.sequence().size() > 1) require_same_counts(digest_of_counts_, mesh);
  const double unit = unit_ / loss_factor_;
  const GradAccumulator ended = std::exchange(*this, {});

  if (mesh.tensor().size() > 1) join_tensor_ranks(sums, mesh.tensor());
  mesh.pipeline().all_reduce(view_of(sums).narrow(0, Field::edited, 1),
                             {"step: edits on any stage"});
  if (sums[Field::counted] != 0 && sums[Field::counted] != mesh.data_and_sequence().size())
    fail<comm::AllRanksError>("{}", kAllOrNone);
  return {sums[Field::divisor],
          unit,
          std::vector<bool>(sums.begin() + Field::first_flag, sums.end()),
          sums[Field::edited] != 0,
          loss,
          ended.passes_,
          ended.micro_batches_,
          ended.is_mean_};
}

}  // namespace deepshard::engine
