#include <ATen/ATen.h>
#include <deepshard/kernels/newton_schulz.h>
#include <deepshard/zero/optim/matrix_exchange.h>

namespace deepshard::zero {
namespace {

/// DeepSpeed takes a convolution's weight as one matrix, and any other tensor as a stack of them.
at::Tensor as_matrices(const at::Tensor& tensor) {
  return tensor.dim() == 4 ? tensor.flatten(1).unsqueeze(0)
                           : tensor.reshape({-1, tensor.size(-2), tensor.size(-1)});
}

/// Collective. `sent` and the result list the tensors for, and from, each rank.
std::vector<at::Tensor> exchange_pieces(const std::vector<std::vector<at::Tensor>>& sent,
                                        const std::vector<int64_t>& sizes, const Group& group,
                                        const at::TensorOptions& options) {
  std::vector<at::Tensor> pieces{at::empty({0}, options)};
  std::vector<int64_t> lengths;
  for (int peer = 0; peer < group.size(); ++peer) {
    pieces.insert(pieces.end(), sent[peer].begin(), sent[peer].end());
    lengths.push_back(sizes[peer * group.size() + group.rank()]);
  }
  const at::Tensor received = at::empty({c10::sum_integers(lengths)}, options);
  group.all_to_all(received, at::cat(pieces), sizes, {"step: Muon's matrices"});
  return received.split_with_sizes(lengths);
}

/// Removes the first elements of `from`, and copies them to `to`.
void take_front(at::Tensor& from, const at::Tensor& to) {
  to.copy_(from.narrow(0, 0, to.numel()));
  from = from.slice(0, to.numel());
}

}  // namespace

MatrixExchange::MatrixExchange(const FlatParams& params, std::span<const size_t> buckets,
                               const std::vector<bool>& used)
    : flat_(params), loads_(params.mesh().stage().size()) {
  for (const size_t bucket : buckets) {
    for (const Member& member : flat_.buckets()[bucket].layout.members) {
      if (used[member.item] && member.range.size() > 0) add_tasks(member.item);
    }
  }
  std::ranges::stable_sort(tasks_, std::greater(), &Task::cost);
  for (Task& task : tasks_) {
    // Among the least busy ranks, the one that already has most of the matrix saves traffic.
    const auto burden = [&](int rank) {
      return std::pair(loads_[rank], -share_of(task, rank, true).size());
    };
    for (int rank = 1; rank < std::ssize(loads_); ++rank) {
      if (burden(rank) < burden(task.worker)) task.worker = rank;
    }
    loads_[task.worker] += task.cost;
  }
}

bool MatrixExchange::is_stack(size_t param) const {
  const at::Tensor& place = flat_.params()[param].place;
  return place.dim() == 3 && place.is_contiguous() &&
         !flat_.placement_of(param).is_tensor_parallel();
}

void MatrixExchange::add_tasks(size_t param) {
  const Param& record = flat_.params()[param];
  const Placement& placement = flat_.placement_of(param);
  const at::IntArrayRef sizes =
      placement.is_tensor_parallel() ? at::IntArrayRef(record.shard.sizes) : record.place.sizes();
  const at::Tensor matrices = as_matrices(at::empty(sizes, at::kMeta));
  const int64_t tasks = is_stack(param) ? matrices.size(0) : 1;
  const double cost = kernels::orthogonalization_cost(matrices.size(1), matrices.size(2)) *
                      (is_stack(param) ? 1 : static_cast<double>(matrices.size(0)));
  const int64_t length = record.range.size() / tasks;
  const int holders = placement.is_expert_parallel() ? flat_.mesh().expert().size() : 1;
  for (int holder = 0; holder < holders; ++holder) {
    for (int64_t at = record.range.begin; at < record.range.end; at += length)
      tasks_.push_back({param, {at, at + length}, holder, cost});
  }
}

Range MatrixExchange::share_of(const Task& task, int rank, bool sends) const {
  const Mesh& mesh = flat_.mesh();
  const Bucket& bucket = flat_.buckets()[flat_.params()[task.param].bucket];
  const int holders = bucket.placement.is_expert_parallel() ? mesh.expert().size() : 1;
  const int along_data = rank / mesh.tensor().size();
  if (along_data % holders != task.expert_rank ||
      (sends && !bucket.placement.is_tensor_parallel() && rank % mesh.tensor().size() != 0))
    return {};
  const auto& [all, shard, replica] = bucket.ranks;
  const int in_shard = along_data / holders % shard.size();
  const int in_replica = along_data / holders / shard.size();
  const Range unique = bucket.layout.chunk(in_shard * replica.size() + in_replica, all.size());
  const Range owned =
      flat_.sharded() ? bucket.layout.chunk(in_shard, shard.size()) : Range{0, bucket.layout.size};
  return clip(sends ? unique : owned, task.range);
}

void MatrixExchange::transform(const std::map<size_t, at::Tensor>& owned,
                               const Function& function) const {
  const Group& stage = flat_.mesh().stage();
  const int ranks = stage.size();
  const at::TensorOptions options = owned.begin()->second.options();
  const auto own_share = [&](const Task& task, bool sends) {
    const size_t bucket = flat_.params()[task.param].bucket;
    const Range share = share_of(task, stage.rank(), sends);
    const int64_t first = task.range.begin + share.begin - flat_.buckets()[bucket].owned.begin;
    return owned.at(bucket).narrow(0, share.size() > 0 ? first : 0, share.size());
  };
  std::vector<int64_t> inbound(static_cast<size_t>(ranks) * ranks);
  std::vector<int64_t> outbound(inbound.size());
  std::vector<std::vector<at::Tensor>> sent(ranks);
  for (const Task& task : tasks_) {
    sent[task.worker].push_back(own_share(task, true));
    for (int rank = 0; rank < ranks; ++rank) {
      inbound[rank * ranks + task.worker] += share_of(task, rank, true).size();
      outbound[task.worker * ranks + rank] += share_of(task, rank, false).size();
    }
  }
  std::vector<at::Tensor> received = exchange_pieces(sent, inbound, stage, options);

  sent.assign(ranks, {});
  for (const Task& task : tasks_) {
    if (task.worker != stage.rank()) continue;
    const int count =
        flat_.placement_of(task.param).is_tensor_parallel() ? flat_.mesh().tensor().size() : 1;
    const auto share_in = [&](const at::Tensor& parts, int rank, bool sends) {
      const Range share = share_of(task, rank, sends);
      return parts[rank % count].slice(0, share.begin, share.end);
    };
    const at::Tensor parts = at::empty({count, task.range.size()}, options);
    for (int rank = 0; rank < ranks; ++rank)
      take_front(received[rank], share_in(parts, rank, true));
    const at::Tensor results = compute(task, parts, function);
    for (int rank = 0; rank < ranks; ++rank) sent[rank].push_back(share_in(results, rank, false));
  }
  received = exchange_pieces(sent, outbound, stage, options);
  for (const Task& task : tasks_) take_front(received[task.worker], own_share(task, false));
}

/// `parts` has a row for each tensor-parallel shard, in the parameter's order in memory. The result
/// is written over it.
at::Tensor MatrixExchange::compute(const Task& task, const at::Tensor& parts,
                                   const Function& function) const {
  const Param& param = flat_.params()[task.param];
  const int64_t count = parts.size(0);
  const size_t skipped = is_stack(task.param) ? 1 : 0;
  std::vector<at::Tensor> shards = parts.unbind();
  for (at::Tensor& shard : shards)
    shard =
        shard.as_strided(param.place.sizes().slice(skipped), param.place.strides().slice(skipped));
  const at::Tensor whole = count == 1 ? shards[0] : param.shard.join(shards);
  std::vector<at::Tensor> matrices = as_matrices(whole).unbind();
  for (at::Tensor& matrix : matrices) matrix = function(matrix, task.param);
  const at::Tensor result =
      (matrices.size() == 1 ? matrices[0] : at::stack(matrices)).reshape(whole.sizes());
  for (int64_t part = 0; part < count; ++part)
    shards[part].copy_(count == 1 ? result : param.shard.cut(result, part, count));
  return parts;
}

}  // namespace deepshard::zero
