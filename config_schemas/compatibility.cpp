// Warnings for configs that deepshard accepts but DeepSpeed 0.19 does not, either when it parses
// them or when training starts.
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/draft.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace deepshard::config {
namespace {

bool coerces_types(std::string_view path) {
  constexpr std::array kStrictBlocks{
      "zero_optimization", "fp16",  "bf16",         "tensor_parallel", "tensorboard",  "wandb",
      "csv_monitor",       "comet", "comms_logger", "compile",         "hybrid_engine"};
  return top_block(path) != path && std::ranges::count(kStrictBlocks, top_block(path)) > 0;
}

}  // namespace

bool deepspeed_is_strict(std::string_view path) {
  return coerces_types(path) || path.starts_with("optimizer.params.") ||
         path.starts_with("scheduler.params.");
}

void compare_value(Draft& draft, const Key& key, const Json& written, const Json& checked) {
  if (!written.is_string() || top_block(key.path) == "deepshard") return;
  const auto& text = written.get_ref<const std::string&>();
  bool misread = false;
  if (key.type == Type::choice && trimmed(text) != text) {
    misread = true;
  } else if (key.type == Type::choice) {
    misread =
        written != checked && key.path != "optimizer.type" && key.path != "communication_data_type";
  } else if (key.type == Type::boolean || key.type == Type::integer || key.type == Type::number) {
    misread = !coerces_types(key.path) ||
              (key.type == Type::integer && text.find_first_of("eE") != std::string::npos);
  }
  if (misread)
    draft.unlike_deepspeed(key.path, fmt::format("would refuse or misread {}; write {}",
                                                 show(written), show(checked)));
}

void compare_combinations(Draft& d) {
  const auto stage = d["zero_optimization.stage"].get<int64_t>();
  const Json optimizer = d["optimizer.type"];
  if (stage > 0 && (optimizer == "SGD" || optimizer == "Lamb") &&
      d["zero_allow_untested_optimizer"] != true) {
    d.unlike_deepspeed("optimizer.type",
                       "refuses it under ZeRO; set zero_allow_untested_optimizer");
  }
  if (!d["scheduler.type"].is_null() && lookup(d.document.root, "scheduler.params").is_null())
    d.unlike_deepspeed("scheduler.type", R"(needs a "params" block beside it)");
  if (optimizer == "SGD" && lookup(d.document.root, "optimizer.type") != "SGD")
    d.unlike_deepspeed("optimizer.type", R"(knows it only as "SGD")");
  if (d["optimizer.params.torch_adam"] == true &&
      d.given.contains("optimizer.params.bias_correction"))
    d.unlike_deepspeed("optimizer.params.bias_correction",
                       "refuses it with torch_adam; remove one");
  if (optimizer == "Lamb" && d["fp16.enabled"] == true && d["fp16.loss_scale"] != 0)
    d.unlike_deepspeed("fp16.loss_scale", "needs a dynamic scale for Lamb; set it to 0");
  const std::string_view contiguous = "activation_checkpointing.contiguous_memory_optimization";
  if (d[contiguous] == true && (d["activation_checkpointing.partition_activations"] != true ||
                                d["activation_checkpointing.number_checkpoints"].is_null())) {
    d.unlike_deepspeed(contiguous, "needs partition_activations and number_checkpoints with it");
  }
  const std::string_view gather = "zero_optimization.allgather_bucket_size";
  if ((stage == 1 || stage == 2) && d[gather].get<int64_t>() % 2 != 0)
    d.unlike_deepspeed(gather, "needs an even size");
  if (stage >= 2 && d["zero_optimization.reduce_scatter"] == true) {
    if (d["prescale_gradients"] == true)
      d.unlike_deepspeed("prescale_gradients",
                         "refuses it with reduce_scatter at this stage; remove it");
    const Json factor = d["gradient_predivide_factor"];
    if (factor.is_number() && factor != 1)
      d.unlike_deepspeed("gradient_predivide_factor",
                         "refuses it with reduce_scatter at this stage; remove it");
  }
  const std::string_view ratio = "zero_optimization.offload_optimizer.ratio";
  if (stage < 3 && d[ratio].is_number() && d[ratio] < 1)
    d.unlike_deepspeed(ratio, "refuses it below stage 3; remove it");
  const Json accumulation = d["data_types.grad_accum_dtype"];
  const char* model = d["bf16.enabled"] == true   ? "bf16"
                      : d["fp16.enabled"] == true ? "fp16"
                                                  : "fp32";
  if (stage == 0 && d.given.contains("data_types.grad_accum_dtype") && accumulation != model)
    d.unlike_deepspeed("data_types.grad_accum_dtype", "needs ZeRO for a type unlike the model's");
  if (const auto lowest = d["fp16.min_loss_scale"].get<double>(); lowest != std::floor(lowest))
    d.unlike_deepspeed("fp16.min_loss_scale", "needs a whole number");
  for (const char* block : {"amp", "progressive_layer_drop", "curriculum_learning"}) {
    if (d[block].is_object() && !d[block].contains("enabled"))
      d.unlike_deepspeed(block, R"(needs "enabled" in this block)");
  }
}

}  // namespace deepshard::config
