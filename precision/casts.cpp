#include <deepshard/precision/casts.h>
#include <fnmatch.h>

namespace deepshard::precision {

at::ScalarType scalar_type(DataType type) {
  if (type == DataType::fp32) return at::kFloat;
  return type == DataType::bf16 ? at::kBFloat16 : at::kHalf;
}

std::optional<at::ScalarType> model_type(const PrecisionConfig& config) {
  if (config.fp16) return at::kHalf;
  return config.bf16 ? std::optional(at::kBFloat16) : std::nullopt;
}

bool is_kept_in_fp32(const PrecisionConfig& config, const std::string& name) {
  return std::ranges::any_of(config.keep_in_fp32, [&](const std::string& pattern) {
    return fnmatch(("*" + pattern + "*").c_str(), name.c_str(), 0) == 0;
  });
}

at::ScalarType param_type(const PrecisionConfig& config, const ModelView::Module& owner,
                          const at::Tensor& param, const std::string& name) {
  const std::optional<at::ScalarType> narrow = model_type(config);
  if (!narrow || !param.is_floating_point()) return param.scalar_type();
  if (is_kept_in_fp32(config, name)) return master_type(param.scalar_type());
  // Buffers keep their type, and normalisation wants its weights in the type of its statistics.
  const std::string statistics = owner.path.empty() ? "running_mean" : owner.path + ".running_mean";
  return std::ranges::count(owner.buffers, statistics, &ModelView::Tensor::name) > 0
             ? param.scalar_type()
             : *narrow;
}

at::ScalarType master_type(at::ScalarType type) {
  return c10::elementSize(type) < 4 ? at::kFloat : type;
}

}  // namespace deepshard::precision
