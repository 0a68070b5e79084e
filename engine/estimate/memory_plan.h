#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/device/memory/report.h>

#include <array>
#include <string_view>
#include <vector>

// Predicts memory by arithmetic alone. Sizes are doubles, so no model overflows them.
namespace deepshard::engine {

/// Describes a model by its numbers of elements, before any tensor-parallel split.
struct ModelShape {
  /// `count` parameters of `elements` elements each.
  struct Params {
    double elements;
    double count;
    bool split;
    /// Their index among a pipeline's layers, where -1 is the last. Without an index, they are
    /// spread over the blocks.
    std::optional<int64_t> layer{};
    bool frozen = false;  ///< it has no gradient, master weights or optimizer state
    bool experts = false;
  };
  std::vector<Params> weights;
  /// The size of a parameter that both ends of the model use. Its gradient stays unreduced
  /// throughout backward.
  double tied = 0;
  double layers = 0;  ///< the blocks
  /// The number of a pipeline's layers before the blocks. The last norm and the head follow the
  /// blocks.
  int64_t front = 0;
  // The remaining sizes are per token.
  double width = 0;
  double saved_replicated = 0;  ///< the activations that one layer saves
  double saved_split = 0;
  /// These are split too, and are saved only on a CPU without fused kernels, for dropout.
  double attention_weights = 0;
  /// These are split too, and are saved only on a GPU in fp32, whose kernel has no grouped queries.
  double repeated_heads = 0;
  /// These are split too, and are saved for a window or a cap, except by the fused kernels.
  double unfused_attention = 0;
  double capped_attention = 0;  ///< of those, what a GPU saves even then
  /// Of `saved_replicated` and `saved_split`, the fused kernels do not save these.
  double fused_replicated = 0;
  double fused_split = 0;
  double matmuls_replicated = 0;  ///< the outputs that selective checkpointing saves
  double matmuls_split = 0;
  double tiled_replicated = 0;  ///< what the MLP saves, of which tiles hold only a part
  double tiled_split = 0;
  double logits = 0;

  double total() const;
  /// Returns the number of elements that are not frozen.
  double trained() const;
  /// Returns the multiplications per token of each of a pipeline's layers.
  std::vector<double> costs(int64_t sequence) const;
};

struct Deployment {
  int64_t ranks = 1;
  int64_t hosts = 1;
  int64_t sequence = 1;
  bool accelerator = false;
  bool verified = false;
};

/// The bytes that one rank uses at its peak.
struct MemoryPlan {
  struct Row {
    std::string_view kind;
    MemoryTier tier;
    double bytes;
  };
  std::vector<Row> rows;

  double total(MemoryTier tier) const;
};

/// Returns a plan for each pipeline stage. Throws Error if the layers do not fit the stages.
std::vector<MemoryPlan> plan_stages(const Config& config, const ModelShape& model,
                                    const Deployment& deployment);
/// Returns the plan of the stage that needs the most device memory.
MemoryPlan plan_memory(const Config& config, const ModelShape& model, const Deployment& deployment);

/// Returns the host memory that a rank needs: the stages' mean on a single host, and otherwise
/// their maximum.
double host_bytes(const Config& config, const ModelShape& model, const Deployment& deployment);

}  // namespace deepshard::engine
