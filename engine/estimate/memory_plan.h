#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/device/memory/report.h>

#include <array>
#include <string_view>
#include <vector>

// Predicts memory and traffic by arithmetic alone. Sizes are doubles, so no model overflows them.
namespace deepshard::engine {

/// Elements, before any tensor-parallel split.
struct ModelShape {
  struct Weights {
    double elements;
    double count;
    bool split;
    /// Its place among a pipeline's layers, where -1 is the last. Without one, the blocks share it.
    std::optional<int64_t> layer{};
  };
  std::vector<Weights> weights;
  /// Of a weight that both ends of the model use, whose gradient is open for all of backward.
  double tied = 0;
  double layers = 0;  ///< the blocks
  /// A pipeline has so many layers before the blocks, and after them the last norm and the head.
  int64_t front = 0;
  // Per token.
  double width = 0;
  double saved_replicated = 0;  ///< by one layer
  double saved_split = 0;
  double attention_weights =
      0;                      ///< also split, but only saved on a CPU, whose kernel has no dropout
  double repeated_heads = 0;  ///< likewise on a GPU in fp32, whose kernel has no grouped queries
  double products_replicated = 0;  ///< the part of those that selective recompute keeps
  double products_split = 0;
  double logits = 0;

  double total() const;
  /// By a pipeline's layer: its multiplications for each token.
  std::vector<double> costs(int64_t sequence) const;
};

struct Deployment {
  int64_t ranks = 1;
  int64_t hosts = 1;
  int64_t sequence = 1;
  bool accelerator = false;
  bool verified = false;
};

/// Bytes on one rank, at its peak.
struct MemoryPlan {
  struct Row {
    std::string_view kind;
    MemoryTier tier;
    double bytes;
  };
  std::vector<Row> rows;
  double sent_per_update = 0;

  double total(MemoryTier tier) const;
};

/// By pipeline stage. Throws Error if the layers do not fit the stages.
std::vector<MemoryPlan> plan_stages(const Config& config, const ModelShape& model,
                                    const Deployment& deployment);
/// Of the stage that needs most of its device.
MemoryPlan plan_memory(const Config& config, const ModelShape& model, const Deployment& deployment);

/// What a rank needs of its host's memory: the stages' mean on one host, and else their most.
double host_bytes(const Config& config, const ModelShape& model, const Deployment& deployment);

}  // namespace deepshard::engine
