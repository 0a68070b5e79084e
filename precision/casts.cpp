#include <deepshard/precision/casts.h>

namespace deepshard::precision {

at::ScalarType scalar_type(DataType type) {
  if (type == DataType::fp32) return at::kFloat;
  return type == DataType::bf16 ? at::kBFloat16 : at::kHalf;
}

std::optional<at::ScalarType> model_type(const PrecisionConfig& config) {
  if (config.fp16) return at::kHalf;
  return config.bf16 ? std::optional(at::kBFloat16) : std::nullopt;
}

at::ScalarType weight_type(const PrecisionConfig& config, const torch::nn::Module& owner,
                           const at::Tensor& weight) {
  const std::optional<at::ScalarType> narrow = model_type(config);
  if (!narrow || !weight.is_floating_point()) return weight.scalar_type();
  // Buffers keep their type, and normalisation wants its weights in the type of its statistics.
  const auto buffers = owner.named_buffers(false);
  const at::Tensor* statistics = buffers.find("running_mean");
  return statistics != nullptr && statistics->defined() ? weight.scalar_type() : *narrow;
}

at::ScalarType master_type(at::ScalarType weights) {
  return c10::elementSize(weights) < 4 ? at::kFloat : weights;
}

std::optional<at::ScalarType> input_type(const PrecisionConfig& config,
                                         const torch::nn::Module& model) {
  if (const auto narrow = model_type(config)) return narrow;
  std::optional<at::ScalarType> type;
  for (const at::Tensor& weight : model.parameters()) {
    if (!weight.is_floating_point()) continue;
    if (type && type != weight.scalar_type()) return std::nullopt;
    type = weight.scalar_type();
  }
  return type;
}

}  // namespace deepshard::precision
