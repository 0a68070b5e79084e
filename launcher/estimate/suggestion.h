#pragma once

#include <deepshard/launcher/config/commands.h>
#include <deepshard/launcher/estimate/step_prediction.h>

namespace deepshard::launcher {

/// The estimate may be a little low, and a GPU's allocator leaves gaps.
inline constexpr double kUsableMemoryShare = 0.9;

struct Suggestion {
  config::Json config;  ///< a whole ds_config.json
  double bytes;         ///< on each GPU
  engine::DryTotals step;
};

/// Returns the fastest variant of the config that fits into GPUs of `bytes`, if there is one.
/// It varies the ZeRO stage, hybrid sharding, tensor parallelism, activation checkpointing and the
/// micro-batch, and turns offload off. The global batch and the precision stay as they are.
/// `written` is `given` before the flags were applied, and the result is a variant of it.
std::optional<Suggestion> suggest_config(const ConfigSource& written, const PreparedConfig& given,
                                         const models::Architecture& model,
                                         const engine::Deployment& deployment,
                                         const engine::Cluster& cluster, double bytes);

}  // namespace deepshard::launcher
