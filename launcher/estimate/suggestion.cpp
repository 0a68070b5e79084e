#include <deepshard/launcher/estimate/suggestion.h>

namespace deepshard::launcher {
namespace {

using config::Json;

// The estimate may be a little low, and a GPU's allocator leaves gaps.
constexpr double kUsableShare = 0.9;

struct Sharding {
  int64_t stage;
  int64_t tensor_ranks;
  int64_t partition_size;
};

/// Returns the file's settings and the overrides in their present spellings, with "auto" filled in.
Json explicit_settings(const Resolution& resolution) {
  const Json values = Json::parse(resolution.resolved_json);
  Json settings = Json::object();
  for (const Setting& setting : resolution.settings) {
    if (setting.origin != Setting::Origin::fallback && setting.origin != Setting::Origin::derived)
      config::store(settings, setting.key, config::lookup(values, setting.key));
  }
  return settings;
}

class ConfigSearch {
 public:
  ConfigSearch(const PreparedConfig& given, const models::Architecture& model,
               const engine::Deployment& deployment, const engine::Cluster& cluster, double bytes)
      : options_(given.options),
        given_(resolve(given.source, given.options)),
        base_(explicit_settings(given_)),
        model_(model),
        deployment_(deployment),
        cluster_(cluster),
        bytes_(bytes * kUsableShare) {
    for (const char* key : {"offload_optimizer", "offload_param", "zero_hpz_partition_size"}) {
      if (base_.contains("zero_optimization")) base_["zero_optimization"].erase(key);
    }
    if (base_.contains("deepshard")) base_["deepshard"].erase("memory_budget");
    base_.erase("activation_checkpointing");
    base_.erase("tensor_parallel");
  }

  std::optional<Suggestion> run() && {
    const models::DecoderConfig& sizes = model_.config();
    const int64_t stage_ranks = deployment_.ranks / given_.config.pipeline.depth();
    for (int64_t tensor = 1; tensor <= cluster_.gpus_per_host; tensor *= 2) {
      if (stage_ranks % tensor != 0 || sizes.key_heads % tensor != 0 || sizes.inner % tensor != 0)
        continue;
      const int64_t data = stage_ranks / tensor;
      const int64_t in_host = cluster_.gpus_per_host / tensor;
      for (int64_t stage = 1; stage <= (data > 1 ? 3 : 1); ++stage) {
        consider({stage, tensor, 1}, data);
        if (in_host > 1 && in_host < data && data % in_host == 0)
          consider({stage, tensor, in_host}, data);
      }
    }
    return std::move(best_);
  }

 private:
  /// Recomputing costs a third more compute, so it is tried only if nothing fits without it.
  void consider(const Sharding& sharding, int64_t data_ranks) {
    if (given_.config.batch.global % data_ranks != 0) return;
    const int64_t per_rank = given_.config.batch.global / data_ranks;
    if (!consider_largest_fit(sharding, per_rank, false))
      consider_largest_fit(sharding, per_rank, true);
  }

  /// Returns whether any micro-batch fits.
  bool consider_largest_fit(const Sharding& sharding, int64_t per_rank, bool recomputes) {
    constexpr int64_t kLargestMicroBatch = 1024;
    // A pipeline needs many micro-batches, so its own size is kept.
    const int64_t largest =
        given_.config.pipeline.depth() > 1 ? given_.config.batch.micro : kLargestMicroBatch;
    for (int64_t micro = std::min(per_rank, largest); micro >= 1; --micro) {
      if (per_rank % micro != 0) continue;
      const Json candidate = variant(sharding, micro, per_rank / micro, recomputes);
      const Resolution resolution = resolve(ConfigSource::from_text(candidate.dump()), options_);
      if (!resolution.valid()) return false;
      const double bytes =
          engine::plan_memory(resolution.config, model_.shape(deployment_.sequence), deployment_)
              .total(MemoryTier::device);
      if (bytes > bytes_) continue;
      const engine::DryTotals step = predict_step(resolution, model_, deployment_, cluster_);
      if (!best_ || step.seconds < best_->step.seconds) best_ = {candidate, bytes, step};
      return true;
    }
    return false;
  }

  Json variant(const Sharding& sharding, int64_t micro, int64_t accumulation,
               bool recomputes) const {
    Json json = base_;
    json["train_batch_size"] = given_.config.batch.global;
    json["train_micro_batch_size_per_gpu"] = micro;
    json["gradient_accumulation_steps"] = accumulation;
    json["zero_optimization"]["stage"] = sharding.stage;
    if (sharding.partition_size > 1)
      json["zero_optimization"]["zero_hpz_partition_size"] = sharding.partition_size;
    if (sharding.tensor_ranks > 1) json["tensor_parallel"]["autotp_size"] = sharding.tensor_ranks;
    if (recomputes) json["activation_checkpointing"] = Json::object();
    return json;
  }

  ResolveOptions options_;
  Resolution given_;
  Json base_;
  const models::Architecture& model_;
  const engine::Deployment& deployment_;
  const engine::Cluster& cluster_;
  double bytes_;
  std::optional<Suggestion> best_;
};

}  // namespace

std::optional<Suggestion> suggest_config(const PreparedConfig& given,
                                         const models::Architecture& model,
                                         const engine::Deployment& deployment,
                                         const engine::Cluster& cluster, double bytes) {
  return ConfigSearch(given, model, deployment, cluster, bytes).run();
}

}  // namespace deepshard::launcher
