#include <deepshard/config_schemas/draft.h>
#include <deepshard/launcher/estimate/suggestion.h>

namespace deepshard::launcher {
namespace {

using config::Json;

struct Sharding {
  int64_t stage;
  int64_t tensor_ranks;
  int64_t partition_size;
};

/// Returns the config's settings without those that the search decides.
Json kept_settings(const ConfigSource& source) {
  Json json = config::written_settings(source);
  const auto erase = [&](const char* block, const char* key) {
    if (config::lookup(json, block).is_object()) json[block].erase(key);
  };
  for (const char* key : {"offload_optimizer", "offload_param", "zero_hpz_partition_size"})
    erase("zero_optimization", key);
  erase("deepshard", "memory_budget");
  json.erase("activation_checkpointing");
  json.erase("tensor_parallel");
  return json;
}

class ConfigSearch {
 public:
  ConfigSearch(const ConfigSource& written, const PreparedConfig& given,
               const models::Architecture& model, const engine::Deployment& deployment,
               const engine::Cluster& cluster, double bytes)
      : options_(given.options),
        given_(resolve(given.source, given.options)),
        written_(kept_settings(written)),
        with_flags_(kept_settings(given.source)),
        model_(model),
        deployment_(deployment),
        cluster_(cluster),
        bytes_(bytes * kUsableMemoryShare) {}

  std::optional<Suggestion> run() && {
    const models::DecoderConfig& sizes = model_.config();
    const int64_t stage_ranks = deployment_.ranks / given_.config.pipeline.depth();
    const int64_t sequence = given_.config.sequence.parallel_size;
    for (int64_t tensor = 1; tensor <= cluster_.gpus_per_host; tensor *= 2) {
      if (stage_ranks % (tensor * sequence) != 0 || sizes.key_heads % tensor != 0 ||
          sizes.inner % tensor != 0 || tensor * sequence > sizes.heads)
        continue;
      const int64_t data = stage_ranks / tensor;  // ZeRO's ranks, which include the sequence groups
      const int64_t in_host = cluster_.gpus_per_host / tensor;
      for (int64_t stage = 1; stage <= (data > 1 ? 3 : 1); ++stage) {
        consider({stage, tensor, 1}, data / sequence);
        if (in_host > 1 && in_host < data && data % in_host == 0)
          consider({stage, tensor, in_host}, data / sequence);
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
      const auto candidate = [&](const Json& base) {
        return variant(base, sharding, micro, per_rank / micro, recomputes);
      };
      const Resolution resolution =
          resolve(ConfigSource::from_text(candidate(with_flags_).dump()), options_);
      if (!resolution.valid()) return false;  // the config's other features rule this one out
      const double bytes =
          engine::plan_memory(resolution.config, model_.shape(deployment_.sequence), deployment_)
              .total(MemoryTier::device);
      if (bytes > bytes_) continue;
      const engine::DryTotals step = predict_step(resolution, model_, deployment_, cluster_);
      if (!best_ || step.seconds < best_->step.seconds) best_ = {candidate(written_), bytes, step};
      return true;
    }
    return false;
  }

  Json variant(Json json, const Sharding& sharding, int64_t micro, int64_t accumulation,
               bool recomputes) const {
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
  Json written_;
  Json with_flags_;
  const models::Architecture& model_;
  const engine::Deployment& deployment_;
  const engine::Cluster& cluster_;
  double bytes_;
  std::optional<Suggestion> best_;
};

}  // namespace

std::optional<Suggestion> suggest_config(const ConfigSource& written, const PreparedConfig& given,
                                         const models::Architecture& model,
                                         const engine::Deployment& deployment,
                                         const engine::Cluster& cluster, double bytes) {
  return ConfigSearch(written, given, model, deployment, cluster, bytes).run();
}

}  // namespace deepshard::launcher
