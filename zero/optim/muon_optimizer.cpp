#include <deepshard/kernels/newton_schulz.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/optim/matrix_exchange.h>
#include <deepshard/zero/optim/muon_optimizer.h>

namespace deepshard::zero {
namespace {

constexpr const char* kMuonMoment = "momentum_buffer";

/// A GPU iterates in DeepSpeed's 16-bit types if the parameter has 16 bits. A CPU would gain little
/// from those, and their rounding would make the result depend on the order of the gradients' sums.
at::ScalarType iteration_type(const at::Tensor& param, NewtonSchulz method) {
  if (param.is_cpu() || param.element_size() > 2)
    return precision::master_type(param.scalar_type());
  return method == NewtonSchulz::gram ? at::kHalf : at::kBFloat16;
}

}  // namespace

MuonOptimizer::MuonOptimizer(const FlatParams& params, const Config& config,
                             storage::OffloadAllocator& allocator)
    : flat_(params),
      allocator_(allocator),
      fused_(config.cpu.fused_kernels),
      adam_(params, {.type = OptimizerType::adam}, config, allocator),
      steps_(params.params().size()) {
  for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket) {
    if (flat_.buckets()[bucket].uses_muon && !flat_.buckets()[bucket].frozen) unfreeze(bucket);
  }
}

void MuonOptimizer::unfreeze(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  if (!record.uses_muon) return adam_.unfreeze(bucket);
  momenta_[bucket] = allocator_.zeros(
      record.owned.size(), record.options.dtype(precision::master_type(record.shard.type())),
      MemoryKind::optimizer);
}

void MuonOptimizer::step(const OptimizerStep& step) {
  std::vector<bool> by_adam = step.used;
  std::vector<OptimizerConfig> adam_options(step.options.begin(), step.options.end());
  for (size_t param = 0; param < by_adam.size(); ++param) {
    adam_options[param].type = OptimizerType::adam;
    adam_options[param].bias_correction = true;
    if (!flat_.buckets()[flat_.params()[param].bucket].uses_muon) continue;
    steps_[param] += step.used[param] ? 1 : 0;
    by_adam[param] = false;
  }
  adam_.step({step.gradients, by_adam, adam_options, step.gradient_scale});

  for (const std::vector<size_t>& buckets : plan_rounds()) {
    std::map<size_t, at::Tensor> updates;
    for (const size_t bucket : buckets) updates[bucket] = advance(bucket, step);
    MatrixExchange(flat_, buckets, step.used)
        .transform(updates, [&](const at::Tensor& matrix, size_t param) {
          const NewtonSchulz method = step.options[param].ns_method;
          return kernels::orthogonalize(matrix, method,
                                        iteration_type(flat_.tensors()[param], method));
        });
    for (const auto& [bucket, update] : updates) apply(bucket, update, step);
  }
}

std::vector<std::vector<size_t>> MuonOptimizer::plan_rounds() const {
  constexpr int64_t kMatricesPerRank = 4;
  constexpr int64_t kLeastPerRank = int64_t{1} << 22;
  const Mesh& mesh = flat_.mesh();
  int64_t per_rank = kLeastPerRank;
  for (const size_t bucket : std::views::keys(momenta_)) {
    for (const Member& member : flat_.buckets()[bucket].layout.members) {
      const at::Tensor& place = flat_.params()[member.item].place;
      per_rank = std::max(per_rank, kMatricesPerRank * place.size(-2) * place.size(-1));
    }
  }
  std::vector<std::vector<size_t>> rounds;
  int64_t room = 0;
  for (const auto& [bucket, momentum] : momenta_) {
    if (room <= 0 || momentum.type() != momenta_.at(rounds.back().front()).type()) {
      rounds.emplace_back();
      room = per_rank * mesh.stage().size();
    }
    rounds.back().push_back(bucket);
    const Bucket& record = flat_.buckets()[bucket];
    room -= record.layout.size * record.placement.shard_group(mesh).size();
  }
  return rounds;
}

at::Tensor MuonOptimizer::advance(size_t bucket, const OptimizerStep& step) const {
  const Bucket& record = flat_.buckets()[bucket];
  const auto momenta = momenta_.at(bucket).fetch({0, record.owned.size()}, flat_.device());
  at::Tensor directions = step.gradients.owned(bucket)
                              .read(flat_.device())
                              .to(momenta->get().dtype(), false, /*copy=*/true)
                              .mul_(step.gradient_scale);
  for (const auto& [param, range] : record.layout.members) {
    if (!step.used[param]) continue;
    const Range here = clip(range, record.owned);
    const at::Tensor gradient = directions.slice(0, here.begin, here.end);
    const double beta = step.options[param].momentum;
    gradient.lerp_(momenta->get().slice(0, here.begin, here.end).lerp_(gradient, 1 - beta), beta);
  }
  momenta->write_back();
  momenta->finish();
  return directions;
}

void MuonOptimizer::apply(size_t bucket, const at::Tensor& update,
                          const OptimizerStep& step) const {
  const Bucket& record = flat_.buckets()[bucket];
  std::vector<kernels::Segment> segments;
  for (const auto& [param, range] : record.layout.members) {
    const Range here = clip(range, record.owned);
    if (!step.used[param] || here.size() == 0) continue;
    kernels::Segment& segment = segments.emplace_back(kernels::Segment{here.begin, here.end, {}});
    segment.coefficients.gradient_scale = 1;
    segment.coefficients.rate = step.options[param].lr;
    segment.coefficients.l2 = step.options[param].weight_decay;
  }
  const Range all{0, record.owned.size()};
  const auto weights = record.shard.fetch(all, flat_.device());
  const auto master = record.master.defined() ? record.master.fetch(all, flat_.device()) : nullptr;
  kernels::update(kernels::Rule::sgd,
                  {weights->get(), master ? master->get() : at::Tensor(), update, {}, {}}, segments,
                  {}, fused_);
  for (const auto& view : {weights, master}) {
    if (!view) continue;
    view->write_back();
    view->finish();
  }
}

OptimizerState MuonOptimizer::state() {
  OptimizerState state = adam_.state();
  for (const auto& [bucket, momentum] : momenta_) {
    const Bucket& record = flat_.buckets()[bucket];
    for (const auto& [param, range] : record.layout.members)
      state.params[param] = {steps_[param],
                             {{kMuonMoment, momentum, range.begin - record.owned.begin}}};
  }
  return state;
}

void MuonOptimizer::load_state(const OptimizerStateReader& saved) {
  adam_.load_state(saved);
  for (const auto& [bucket, momentum] : momenta_) {
    const Bucket& record = flat_.buckets()[bucket];
    const at::Tensor owned = at::zeros({record.owned.size()}, momentum.type());
    for (const auto& [param, range] : record.layout.members) {
      steps_[param] = saved.steps(param);
      if (std::ranges::count(saved.moments(param), kMuonMoment) == 0) continue;
      const Range here = clip(range, record.owned);
      owned.slice(0, here.begin, here.end).copy_(saved.read(param, kMuonMoment));
    }
    momentum.write(owned);
  }
}

}  // namespace deepshard::zero
