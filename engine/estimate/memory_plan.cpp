#include <deepshard/config_schemas/optimizers.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/parallel/pipeline/balance.h>
#include <deepshard/zero/params/layout.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>

namespace deepshard::engine {
namespace {

constexpr double kMebibyte = 1 << 20;
// These are measured: a rank's private memory for LibTorch and MPI, and the code pages that a
// host's ranks share.
constexpr double kPrivateRuntime = 70 * kMebibyte;
constexpr double kSharedRuntime = 100 * kMebibyte;
// These follow from NCCL's buffer sizes: a communicator's connections along its rings and trees,
// and those to one more peer, which sums in rank order need.
constexpr double kNcclRings = 600 * kMebibyte;
constexpr double kNcclPeer = 380 * kMebibyte;

double bytes_of(std::optional<DataType> type, double otherwise) {
  return !type ? otherwise : type == DataType::fp32 ? 4 : 2;
}

class StageEstimator {
 public:
  /// `model` is the part of the model on pipeline stage `stage`.
  StageEstimator(const Config& config, const ModelShape& model, const Deployment& deployment,
                 int stage)
      : stage_(stage),
        stages_(config.pipeline.depth()),
        config_(config),
        zero_(config.zero),
        model_(model),
        deployment_(deployment),
        group_(static_cast<double>(std::max<int64_t>(1, config.tensor_parallel))),
        replicas_(static_cast<double>(deployment.ranks) / group_ / stages_),
        shards_(static_cast<double>(zero::shard_group_size(zero_, std::llround(replicas_)))),
        element_(config.precision.bf16 || config.precision.fp16 ? 2 : 4),
        tokens_(static_cast<double>(config.batch.micro) * static_cast<double>(deployment.sequence) /
                static_cast<double>(config.sequence.parallel_size)),
        param_tier_(zero_.stage == 3 ? tier_of(zero_.offload_param) : MemoryTier::device),
        state_tier_(tier_of(zero_.offload_optimizer)) {
    const bool gathers = zero_.stage == 3 && (replicas_ > 1 || param_tier_ != MemoryTier::device);
    double small = 0;
    double in_blocks = 0;
    for (const auto& [elements, count, split, layer, frozen, experts] : model.weights) {
      if (count == 0) continue;
      const double local = elements / (split ? group_ : experts ? config.experts.ranks() : 1);
      // Fewer ranks shard the experts, so each shard counts that many times.
      const double copies = experts ? std::min<double>(config.experts.ranks(), shards_) - 1 : 0;
      more_of_all_ += copies * local * count;
      if (!frozen) more_trained_ += copies * local * count;
      all_ += local * count;
      largest_ = std::max(largest_, local);
      const bool is_small = local <= static_cast<double>(zero_.param_persistence_threshold);
      if (is_small) small += local * count;
      if (frozen) continue;
      trained_ += local * count;
      largest_trained_ = std::max(largest_trained_, local);
      if (!is_small && !layer) in_blocks += local * count;
    }
    gathered_ =
        gathers ? all_ - std::min(small, static_cast<double>(
                                             zero_.model_persistence_threshold.value_or(INT64_MAX)))
                : 0;
    if (gathers && deployment.accelerator && model.layers > 0)
      coalesced_ =
          std::min(in_blocks / model.layers, static_cast<double>(zero::coalescing_limit(zero_)));
    in_place_ = !deployment.accelerator &&
                static_cast<double>(deployment.ranks) / static_cast<double>(deployment.hosts) >=
                    shards_ * group_ &&
                config.transport != TransportType::mpi && param_tier_ == MemoryTier::device;
  }

  MemoryPlan plan() {
    add_state();
    add_passes();
    add("NCCL's buffers", MemoryTier::device, nccl_bytes());
    const double per_host =
        std::ceil(static_cast<double>(deployment_.ranks) / static_cast<double>(deployment_.hosts));
    add("program", deployment_.accelerator ? MemoryTier::host : MemoryTier::device,
        kPrivateRuntime + kSharedRuntime / per_host);
    if (deployment_.verified) {
      // This covers all of plain training's state, and what is compared with it.
      constexpr double kBytesPerTrained = 40;
      constexpr double kBytesPerFrozen = 12;
      const double frozen = model_.total() - model_.trained();
      constexpr double kBytesPerUndivided = 12;
      const bool is_split =
          group_ * stages_ > 1 || config_.sequence.parallel_size > 1 || config_.experts.ranks() > 1;
      add("verify", MemoryTier::device,
          is_split ? kBytesPerUndivided * model_.total() * stages_ : 0);
      add("verify", MemoryTier::device,
          (kBytesPerTrained * model_.trained() + kBytesPerFrozen * frozen) / group_);
    }
    return std::move(plan_);
  }

 private:
  MemoryTier tier_of(const OffloadConfig& offload) const {
    if (offload.device == OffloadDevice::nvme) return MemoryTier::disk;
    return offload.device == OffloadDevice::cpu && deployment_.accelerator ? MemoryTier::host
                                                                           : MemoryTier::device;
  }

  bool shards_gradients() const {
    return zero_.stage >= 2 && (replicas_ > 1 || state_tier_ != MemoryTier::device);
  }

  void add(std::string_view kind, MemoryTier tier, double bytes) {
    const auto same = std::ranges::find_if(
        plan_.rows, [&](const auto& row) { return row.kind == kind && row.tier == tier; });
    if (same != plan_.rows.end()) {
      same->bytes += bytes;
    } else if (bytes > 0) {
      plan_.rows.push_back({kind, tier, bytes});
    }
  }

  double live_gathered() const {
    if (gathered_ == 0 || in_place_) return 0;
    const auto reach = std::max(static_cast<double>(zero_.max_reuse_distance) / 2,
                                static_cast<double>(zero_.prefetch_bucket_size) + 2 * coalesced_);
    return std::min(gathered_,
                    std::max(largest_, std::min(reach + largest_,
                                                static_cast<double>(zero_.max_live_parameters))));
  }

  void add_state() {
    add("weights", MemoryTier::device, (all_ - gathered_) * element_);
    add("weights", param_tier_,
        (gathered_ > 0 ? gathered_ + more_of_all_ : 0) / shards_ * element_);
    add("gathered weights", MemoryTier::device, live_gathered() * element_);
    const double gradient = (trained_ + (shards_gradients() ? more_trained_ : 0)) *
                            bytes_of(config_.precision.accumulation, element_);
    add("gradients", shards_gradients() ? state_tier_ : MemoryTier::device,
        gradient / (shards_gradients() ? shards_ : 1));
    const double states = config::moments_of(config_.optimizer) + (element_ < 4 ? 1 : 0);
    add("optimizer", state_tier_,
        4 * states * (zero_.stage >= 1 ? (trained_ + more_trained_) / shards_ : trained_));
  }

  bool recomputes() const {
    return stages_ > 1 ? config_.pipeline.checkpoint != PipelineCheckpoint::never
                       : config_.activations.enabled;
  }

  /// Returns the number of micro-batches that are between their forward and backward passes.
  double live() const {
    const int64_t all = config_.batch.accumulation;
    if (stages_ == 1) return 1;
    return static_cast<double>(config_.pipeline.schedule == PipelineSchedule::gpipe
                                   ? all
                                   : std::min<int64_t>(all, stages_ - stage_));
  }

  /// If anything is frozen, then so are the embedding and the head.
  bool is_all_trained() const { return trained_ == all_; }

  bool fuses_head() const { return config_.cpu.fused_kernels && group_ == 1; }

  /// Returns the bytes that the head holds for backward: all logits, or one block of them and the
  /// head's gradient.
  double head_bytes(double element) const {
    if (!fuses_head() || model_.logits == 0)
      return tokens_ * model_.logits / group_ * 4 /
             (group_ > 1 ? static_cast<double>(config_.sequence.tiles) : 1);
    const auto block = static_cast<double>(kernels::head_block_rows(
        std::llround(model_.logits), std::llround(element), deployment_.accelerator));
    const double width = is_all_trained() ? model_.width : 0;
    const double blockwise = block * element + width * (element == 4 ? 4 : 6);
    const bool all_logits =
        config_.precision.fp16 || tokens_ <= block + width * (element == 4 ? 1 : 3);
    return model_.logits * (all_logits ? tokens_ * element : blockwise);
  }

  /// The peak is either at the logits' gradient, or at the start of the layers' backward.
  void add_passes() {
    const ActivationConfig& options = config_.activations;
    const double element = config_.precision.autocast ? 2 : element_;
    double replicated = model_.saved_replicated;
    double split = model_.saved_split;
    if (deployment_.accelerator) {
      split += (config_.cpu.fused_kernels ? model_.capped_attention : model_.unfused_attention) +
               (element == 4 ? model_.repeated_heads : 0);
    }
    if (config_.cpu.fused_kernels) {
      replicated -= model_.fused_replicated;
      split -= model_.fused_split;
    }
    if (!deployment_.accelerator &&
        (!config_.cpu.fused_kernels || config_.cpu.matrix_library == MatrixLibrary::libtorch))
      split += model_.unfused_attention + model_.attention_weights;
    const double token_ranks = config_.sequence.in_tensor_group ? group_ : 1;
    // The linear layers still save the two normed inputs of all the group's tokens.
    const double gathered = 2 * model_.width;
    if (token_ranks > 1) replicated = gathered + (replicated - gathered) / token_ranks;
    if (config_.sequence.parallel_size > 1) split += model_.width;  // attention's result, twice
    const double mlp =
        tokens_ * (model_.tiled_replicated / token_ranks + model_.tiled_split / group_) * element;
    const auto tiles = static_cast<double>(config_.sequence.tiles);
    const double layer = tokens_ * (replicated + split / group_) * element - (tiles > 1 ? mlp : 0);
    const double logits = head_bytes(element);
    double held = live() * model_.layers * layer + (live() - 1) * logits;
    double recomputed = 0;
    if (recomputes()) {
      double regions =
          options.regions > 0 ? static_cast<double>(options.regions) / stages_ : model_.layers;
      if (const int64_t interval = config_.pipeline.checkpoint_interval;
          stages_ > 1 && interval > 0)
        regions = model_.layers / static_cast<double>(interval);
      regions = std::max(1.0, std::min(model_.layers, std::ceil(regions)));
      const double input = tokens_ * model_.width * element / token_ranks;
      const MemoryTier tier =
          deployment_.accelerator
              ? (options.offload ? MemoryTier::host : MemoryTier::device)
              : (options.offload_path.empty() ? MemoryTier::device : MemoryTier::disk);
      add("kept inputs", tier, live() * regions * input / (options.partition ? group_ : 1));
      held = options.selective
                 ? live() * model_.layers * tokens_ *
                       (model_.matmuls_replicated + model_.matmuls_split / group_) * element
                 : 0;
      recomputed = std::ceil(model_.layers / regions) * layer;
      if (stages_ > 1 && config_.pipeline.checkpoint == PipelineCheckpoint::except_last)
        held += model_.layers * layer;
    }
    double buckets = 0;
    if (shards_gradients()) {
      const int64_t limit =
          zero::bucket_limit(zero_, deployment_.accelerator, std::llround(shards_));
      const double bucket =
          coalesced_ > 0 ? coalesced_ : std::min(trained_, static_cast<double>(limit));
      const bool overlaps =
          deployment_.accelerator ? zero_.overlap_comm_on_gpu : zero_.overlap_comm;
      const double tied = is_all_trained() ? model_.tied / group_ : 0;
      buckets = (std::max(tied, largest_trained_) + bucket * (overlaps ? 3 : 1)) * element_;
      // A call holds a second copy of its gradients to cast them, or to sum them in rank order.
      const double sent = bytes_of(config_.precision.communication, element_);
      if (deployment_.accelerator && (sent != element_ || config_.deterministic))
        buckets += std::max(bucket, largest_trained_) * sent;
    }
    if (config_.precision.autocast && !recomputes())
      held += live() * all_ * 2;  // the parameters' casts
    const double in_layers = recomputed + layer / 2 + (tiles > 1 ? 1.5 * mlp / tiles : 0);
    const bool peaks_at_logits =
        !fuses_head() && 3 * logits > buckets + std::max(logits, in_layers);
    add("activations", MemoryTier::device,
        held + (peaks_at_logits ? 3 * logits : std::max(logits, in_layers)));
    add("gradient buckets", MemoryTier::device, peaks_at_logits ? 0 : buckets);
  }

  /// Counts a communicator for each group that carries a GPU's tensors, and a second one for those
  /// that carry two directions at once.
  double nccl_bytes() const {
    if (!deployment_.accelerator) return 0;
    const bool is_hybrid = shards_ < replicas_;
    const double data = replicas_ == 1 ? 0 : (is_hybrid ? 3 : 1) + (zero_.stage > 0 ? 1 : 0);
    const double tensor = group_ == 1 ? 0 : config_.activations.partition ? 2 : 1;
    const double pipeline =
        stages_ == 1 ? 0 : 1 + (stage_ > 0 ? 2 : 0) + (stage_ + 1 < stages_ ? 2 : 0);
    const double all_pairs =
        config_.deterministic ? (shards_ - 1 + replicas_ / shards_ - 1 + group_ - 1) : 0;
    return (data + tensor + pipeline) * kNcclRings + std::min(all_pairs, 64.0) * kNcclPeer;
  }

  int stage_;
  int stages_;
  const Config& config_;
  const ZeroConfig& zero_;
  const ModelShape& model_;
  const Deployment& deployment_;
  double group_;
  double replicas_;
  double shards_;  // of `replicas_`, the data-parallel ranks
  double element_;
  double tokens_;
  double more_of_all_ = 0;
  double more_trained_ = 0;
  MemoryTier param_tier_;
  MemoryTier state_tier_;
  double all_ = 0;  // elements of this rank's part of the model
  double trained_ = 0;
  double coalesced_ = 0;  // the gradients that one call reduces at stage 3
  double largest_ = 0;
  double largest_trained_ = 0;
  double gathered_ = 0;
  bool in_place_;
  MemoryPlan plan_;
};

/// Returns the shape of the pipeline's layers in [`begin`, `end`).
ModelShape part_of(ModelShape model, int64_t begin, int64_t end) {
  const int64_t after_blocks = model.front + static_cast<int64_t>(model.layers);
  const int64_t length = after_blocks + 2;
  const auto blocks = static_cast<double>(std::clamp(end, model.front, after_blocks) -
                                          std::clamp(begin, model.front, after_blocks));
  for (auto& [elements, count, split, layer, frozen, experts] : model.weights) {
    const int64_t place = (layer.value_or(0) + length) % length;
    count = !layer ? count / model.layers * blocks : begin <= place && place < end ? count : 0;
  }
  if (begin > 0 && end == length && model.tied > 0)
    model.weights.push_back({model.tied, 1, true, {}, model.weights.front().frozen});
  if (begin > 0 && end < length) model.tied = 0;
  if (end < length) model.logits = 0;
  model.layers = blocks;
  return model;
}

/// Predicts the number of layers on each stage. A balance by time or memory is assumed to follow
/// the costs.
std::vector<int64_t> likely_balance(const PipelineConfig& config, const ModelShape& model,
                                    int64_t sequence) {
  std::vector<double> costs = model.costs(sequence);
  pipeline::require_fit(config.balance, std::ssize(costs), config.depth());
  if (!config.balance.empty()) return config.balance;
  for (int64_t layer = 0; layer < std::ssize(costs); ++layer) {
    if (config.partition == PipelinePartition::uniform) costs[layer] = 1;
    if (config.partition == PipelinePartition::parameters)
      costs[layer] = part_of(model, layer, layer + 1).total();
  }
  return pipeline::balance_by(costs, config.depth());
}

}  // namespace

double ModelShape::total() const {
  double sum = 0;
  for (const Params& each : weights) sum += each.elements * each.count;
  return sum;
}

double ModelShape::trained() const {
  double sum = 0;
  for (const Params& each : weights) sum += each.frozen ? 0 : each.elements * each.count;
  return sum;
}

double MemoryPlan::total(MemoryTier tier) const {
  double sum = 0;
  for (const Row& row : rows) sum += row.tier == tier ? row.bytes : 0;
  return sum;
}

std::vector<double> ModelShape::costs(int64_t sequence) const {
  const double block =
      part_of(*this, front, front + 1).total() + width * static_cast<double>(sequence);
  std::vector<double> all(front, width);
  all.insert(all.end(), static_cast<size_t>(layers), block);
  all.insert(all.end(), {width, logits * width});
  return all;
}

std::vector<MemoryPlan> plan_stages(const Config& config, const ModelShape& model,
                                    const Deployment& deployment) {
  if (config.pipeline.depth() == 1) return {StageEstimator(config, model, deployment, 0).plan()};
  std::vector<MemoryPlan> plans;
  int64_t begin = 0;
  for (const int64_t length : likely_balance(config.pipeline, model, deployment.sequence)) {
    plans.push_back(StageEstimator(config, part_of(model, begin, begin + length), deployment,
                                   static_cast<int>(plans.size()))
                        .plan());
    begin += length;
  }
  return plans;
}

MemoryPlan plan_memory(const Config& config, const ModelShape& model,
                       const Deployment& deployment) {
  return std::ranges::max(plan_stages(config, model, deployment), {},
                          [](const MemoryPlan& plan) { return plan.total(MemoryTier::device); });
}

double host_bytes(const Config& config, const ModelShape& model, const Deployment& deployment) {
  double sum = 0;
  double most = 0;
  for (const MemoryPlan& plan : plan_stages(config, model, deployment)) {
    const double bytes = plan.total(MemoryTier::host) +
                         (deployment.accelerator ? 0 : plan.total(MemoryTier::device));
    sum += bytes;
    most = std::max(most, bytes);
  }
  return deployment.hosts == 1 ? sum / config.pipeline.depth() : most;
}

}  // namespace deepshard::engine
