#include <deepshard/common/error.h>
#include <deepshard/config_schemas/batch.h>
#include <deepshard/config_schemas/draft.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace deepshard::config {
namespace {

using enum Finding::Severity;
using enum Finding::Kind;

constexpr std::string_view kBudget = "deepshard.memory_budget";

std::optional<int64_t> integer(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<int64_t>());
}

void default_to(Draft& d, std::string_view key, const Json& value) {
  if (!d.given.contains(key)) store(d.values, key, value);
}

/// Returns the number of ranks that a key asks for, where 0 means 1.
int64_t size_of(const Draft& d, std::string_view key) {
  return std::max<int64_t>(1, integer(d[key]).value_or(1));
}

/// Returns the number of data-parallel ranks, if it is known.
std::optional<int64_t> divide_world(Draft& d) {
  std::optional<int64_t> ranks = d.options.world_size;
  for (const std::string_view key :
       {"tensor_parallel.autotp_size", "pipeline.stages", "sequence_parallel_size"}) {
    const int64_t size = integer(d[key]).value_or(1);
    if (size <= 1) continue;
    if (ranks && *ranks % size == 0) {
      *ranks /= size;
    } else if (ranks) {
      d.report(error, invalid, key,
               "is {}, which does not divide {} ranks; change it, or the number of ranks", size,
               *ranks);
      ranks.reset();
    }
  }
  return ranks;
}

void hybrid_sharding_rules(Draft& d, std::optional<int64_t> ranks) {
  constexpr std::string_view kKey = "zero_optimization.zero_hpz_partition_size";
  const int64_t size = integer(d[kKey]).value_or(1);
  if (size <= 1) return;
  if (d["zero_optimization.stage"] == 0) {
    d.report(note, idle, kKey, "has no effect: stage 0 shards nothing");
  } else if (ranks && *ranks <= size) {
    d.report(note, idle, kKey, "has no effect: there are only {} data-parallel ranks", *ranks);
  } else if (ranks && *ranks % size != 0) {
    d.report(warning, idle, kKey,
             "is {}, which does not divide {} data-parallel ranks, so the state is sharded over "
             "all of them",
             size, *ranks);
  } else {
    d.report(note, defaulted, kKey,
             "each group of {} ranks holds all the state, also the optimizer's; DeepSpeed "
             "replicates only the parameters",
             size);
  }
}

bool divides_experts(const Draft& d) {
  return d["expert_parallel.enabled"] == true && size_of(d, "expert_parallel.autoep_size") > 1;
}

void expert_rules(Draft& d, std::optional<int64_t> ranks) {
  constexpr std::string_view kKey = "expert_parallel.autoep_size";
  if (divides_experts(d) && ranks && *ranks % size_of(d, kKey) != 0)
    d.report(error, invalid, kKey,
             "is {}, which does not divide the {} data- and sequence-parallel ranks; change it, or "
             "the number of ranks",
             size_of(d, kKey), *ranks);
}

void batch_rules(Draft& d) {
  constexpr std::array kKeys{"train_batch_size", "train_micro_batch_size_per_gpu",
                             "gradient_accumulation_steps"};
  std::optional<int64_t> ranks = divide_world(d);
  // ZeRO and the experts also divide their state among the ranks that split a sample.
  const auto sharding_ranks =
      ranks ? std::optional(*ranks * size_of(d, "sequence_parallel_size")) : std::nullopt;
  hybrid_sharding_rules(d, sharding_ranks);
  expert_rules(d, sharding_ranks);
  for (const char* key : {"communication_data_type", "zero_optimization.overlap_comm"}) {
    if (sharding_ranks == 1 && d.given.contains(key) && d[key] != false)
      d.report(note, idle, key, "has no effect: there is one data-parallel rank");
  }
  if (std::ranges::any_of(kKeys, [&](auto key) { return d.rejected.contains(key); })) return;
  const GivenBatchSizes given{integer(d[kKeys[0]]), integer(d[kKeys[1]]), integer(d[kKeys[2]])};
  const bool automatic = d.unfilled.contains(kKeys[0]) || d.unfilled.contains(kKeys[1]);
  if (!given.global && !given.micro && automatic && !d.options.for_training) {
    if (!d.options.world_size)
      d.report(note, defaulted, kKeys[0],
               "the batch sizes are left to the application, so they fit any number of ranks");
    return;
  }
  if (!given.global && !given.micro && d.options.optional_batch) {
    return d.report(warning, defaulted, kKeys[1],
                    "is absent, and so is train_batch_size; deepshard train then takes "
                    "--micro-batch, or 8, but DeepSpeed and the library need one of them");
  }
  try {
    if (!ranks) {
      // Any rank count will do, so try the one that is most likely to fit.
      const int64_t fitting = given.global && given.micro && given.accumulation
                                  ? *given.global / *given.micro / *given.accumulation
                                  : 1;
      derive_batch_sizes(given, std::max<int64_t>(1, fitting));
      const int64_t per_group = size_of(d, "tensor_parallel.autotp_size") *
                                size_of(d, "pipeline.stages") *
                                size_of(d, "sequence_parallel_size");
      d.report(note, defaulted, kKeys[given.global ? 0 : 1], "the batch sizes fit {}",
               describe_fitting_ranks(given, per_group));
      return;
    }
    const BatchSizes sizes = derive_batch_sizes(given, *ranks);
    store(d.values, kKeys[0], sizes.global);
    store(d.values, kKeys[1], sizes.micro);
    store(d.values, kKeys[2], sizes.accumulation);
  } catch (const Error& fault) {
    d.report(error, invalid, kKeys[0], "{}", fault.what());
  }
}

void optimizer_rules(Draft& d) {
  const Json type = d["optimizer.type"];
  if (type.is_null()) return;
  const auto param = [&](std::string_view name) {
    return d[fmt::format("optimizer.params.{}", name)];
  };
  const bool decoupled = type == "AdamW" || param("adam_w_mode") == true;
  if (type == "Muon" && !param("lr").is_null()) {
    default_to(d, "optimizer.params.muon_lr", param("lr"));
    default_to(d, "optimizer.params.adam_lr", param("lr"));
  }
  if (type == "Muon") store(d.values, "optimizer.params.lr", param("muon_lr"));
  if (type == "Muon" && param("torch_adam") == true)
    d.report(note, idle, "optimizer.params.torch_adam",
             "has no effect: there is one implementation of AdamW");
  if (param("torch_adam") == true && decoupled && type != "Muon")
    default_to(d, "optimizer.params.weight_decay", 0.01);
  if (type == "Adam" && param("weight_decay") > 0 &&
      !d.given.contains("optimizer.params.adam_w_mode")) {
    d.report(note, defaulted, "optimizer.type",
             "Adam decays weights as AdamW does; set optimizer.params.adam_w_mode to false to add "
             "the decay to the gradient");
  }
  if (type == "AdamW" && param("adam_w_mode") == false) {
    d.advise(idle, "optimizer.params.adam_w_mode",
             "has no effect: AdamW always decouples the decay");
  }
  if (param("nesterov") == true && (param("momentum") == 0 || param("dampening") != 0)) {
    d.report(error, invalid, "optimizer.params.nesterov",
             "needs a momentum above 0 and a dampening of 0");
  }
  if (type == "Lamb" && param("min_coeff") > param("max_coeff")) {
    d.report(error, invalid, "optimizer.params.min_coeff", "is above max_coeff, {}",
             show(param("max_coeff")));
  }
}

void trainer_schedule_rules(Draft& d) {
  const auto path = [](std::string_view name) {
    return fmt::format("deepshard.scheduler.{}", name);
  };
  const Json type = d[path("name")];
  if (type.is_null()) {
    if (!d[path("warmup_steps")].is_null() || !d[path("total_steps")].is_null())
      d.report(error, invalid, "deepshard.scheduler", R"(has no name; add one, such as "linear")");
    return;
  }
  if (!d["scheduler.type"].is_null() || d.options.client_schedule)
    d.report(error, invalid, path("name"), "is a second schedule; remove it, or the other one");
  if (type == "constant" && d[path("warmup_steps")] > 0)
    d.report(error, invalid, path("warmup_steps"),
             "has no effect on a constant schedule; choose constant_with_warmup");
  if ((type == "linear" || type == "cosine") && d[path("total_steps")].is_null() &&
      (d.options.for_training || !d.unfilled.contains(path("total_steps"))))
    d.report(error, invalid, path("name"), "needs total_steps beside it");
}

void scheduler_rules(Draft& d) {
  const Json type = d["scheduler.type"];
  if (type.is_null()) return;
  const auto path = [](std::string_view name) { return fmt::format("scheduler.params.{}", name); };
  const bool explicit_peak = d.given.contains(path("warmup_max_lr"));
  const bool automatic_peak = d.unfilled.contains(path("warmup_max_lr"));
  if (automatic_peak) default_to(d, path("warmup_max_lr"), Json(d["optimizer.params.lr"]));
  if (type == "WarmupLR") default_to(d, path("warmup_max_lr"), Json(d["optimizer.params.lr"]));
  if (type == "OneCycle") {
    default_to(d, path("cycle_second_step_size"), Json(d[path("cycle_first_step_size")]));
    default_to(d, path("cycle_second_stair_count"), Json(d[path("cycle_first_stair_count")]));
    if (d[path("cycle_momentum")] == true && !d["optimizer.type"].is_null()) {
      if (d["optimizer.params.betas"].is_null()) {
        d.report(note, idle, path("cycle_momentum"), "has no effect: this optimizer has no betas");
      } else if (d.given.contains("optimizer.params.betas")) {
        d.advise(idle, "optimizer.params.betas",
                 "has no effect: OneCycle replaces them unless cycle_momentum is false");
      }
    }
  }
  if (const Json& total = d[path("total_num_steps")];
      !total.is_null() && !d.unfilled.contains(path("warmup_num_steps")) &&
      d[path("warmup_num_steps")] > total) {
    d.report(warning, invalid, path("warmup_num_steps"),
             "is above total_num_steps, {}, so the warm-up never ends", show(total));
  }
  const bool starts_at_zero = d[path("warmup_min_lr")] == 0 || d[path("warmup_min_ratio")] == 0;
  if (starts_at_zero && d[path("last_batch_iteration")] == -1) {
    d.report(
        note, defaulted, "scheduler.type",
        "the first two steps run at a learning rate of 0, as in DeepSpeed; to avoid that, set {}",
        type == "WarmupCosineLR" ? "warmup_min_ratio" : "warmup_min_lr");
  }
  const bool uses_optimizer_lr =
      automatic_peak || type == "WarmupCosineLR" || (type == "WarmupLR" && !explicit_peak);
  if (!uses_optimizer_lr && d.given.contains("optimizer.params.lr") &&
      d["optimizer.params.lr"] != d[path("warmup_max_lr")]) {
    if (type == "WarmupDecayLR" && !explicit_peak) {
      d.report(warning, idle, "optimizer.params.lr",
               "has no effect: WarmupDecayLR sets the learning rate, which peaks at 0.001 unless "
               "scheduler.params.warmup_max_lr is a number");
    } else {
      d.advise(idle, "optimizer.params.lr", "has no effect: {} sets the learning rate",
               type.get<std::string>());
    }
  }
}

void precision_rules(Draft& d) {
  if (d["deepshard.tf32"] == true && d["deterministic_mode"] == true)
    d.advise(idle, "deepshard.tf32", "has no effect: deterministic_mode turns TF32 off");
  const bool bf16 = d["bf16.enabled"] == true;
  const bool fp16 = d["fp16.enabled"] == true;
  if (bf16 && fp16) d.report(error, invalid, "bf16.enabled", "is on, and so is fp16; choose one");
  const char* param_dtype = bf16 ? "bf16" : fp16 ? "fp16" : "fp32";
  if (const Json& type = d["data_types.param_dtype"]; !type.is_null() && type != param_dtype) {
    d.report(error, invalid, "data_types.param_dtype",
             "is {}, but the parameters are {}; remove it, or change bf16.enabled or fp16.enabled",
             show(type), param_dtype);
  }
  // In bf16, a sum of 32 terms is off by about 1%, and one of several hundred stops growing.
  constexpr int64_t kLongSum = 32;
  if (const char* key = "data_types.grad_accum_dtype";
      (bf16 || fp16) && !d.given.contains(key) && d["gradient_accumulation_steps"] >= kLongSum) {
    store(d.values, key, "fp32");
    d.report(note, defaulted, key, "is absent, so the long sum over the micro-batches is in fp32");
  }
  if (const char* key = "data_types.keep_in_fp32_modules"; !bf16 && !fp16 && !d[key].empty())
    d.report(note, idle, key, "has no effect: bf16 and fp16 are off");
  if (!bf16 && d.given.contains("bf16.check_grad_overflow")) {
    d.report(note, idle, "bf16.check_grad_overflow", "has no effect: bf16 is off");
  }
}

void loss_scale_rules(Draft& d) {
  const Json type = d["torch_autocast.dtype"];
  const bool autocast = d["torch_autocast.enabled"] == true;
  if (!autocast && !type.is_null())
    d.report(note, idle, "torch_autocast.dtype", "has no effect: torch_autocast is off");
  const bool scaled =
      d["fp16.enabled"] == true ||
      (autocast && (type.is_null() || type.get<std::string>().find("bf") == std::string::npos));
  const bool dynamic = scaled && d["fp16.loss_scale"] == 0;
  for (const std::string_view name : {"loss_scale", "initial_scale_power", "loss_scale_window",
                                      "hysteresis", "consecutive_hysteresis", "min_loss_scale"}) {
    const std::string key = fmt::format("fp16.{}", name);
    if (!d.given.contains(key) || dynamic || (scaled && name == "loss_scale")) continue;
    d.report(note, idle, key, "has no effect: {}",
             scaled ? "the loss scale is fixed" : "fp16 is off");
  }
  for (const char* key : {"fp16.loss_scale_window", "fp16.min_loss_scale"}) {
    if (dynamic && d[key] == 0)
      d.report(error, invalid, key, "is 0, but a dynamic loss scale needs more");
  }
}

void offload_rules(Draft& d, std::string_view name, bool applies) {
  const std::string device = fmt::format("zero_optimization.{}.device", name);
  const std::string path = fmt::format("zero_optimization.{}.nvme_path", name);
  const bool has_path = d[path].is_string() && !d[path].get<std::string>().empty();
  if (d[device] != "none" && !applies) {
    d.advise(idle, device, "has no effect below stage 3");
  } else if (d[device] == "cpu") {
    d.advise(idle, device,
             "has no effect on a CPU device, whose memory is the host's; there, use nvme");
  } else if (d[device] == "nvme" && !has_path) {
    d.report(d.options.for_training ? error : warning, invalid, path,
             "is absent, but nvme needs a folder on a disk");
  }
  if (d[device] != "nvme" && has_path)
    d.report(note, idle, path, "has no effect: the device is not nvme");
}

void zero_rules(Draft& d) {
  if (d.rejected.contains("zero_optimization.stage")) return;
  const Json stage = d["zero_optimization.stage"];
  if (stage == 3) default_to(d, "zero_optimization.overlap_comm", true);
  if (stage == 3 && d["zero_optimization.offload_param.device"] == "nvme") {
    default_to(d, "zero_optimization.stage3_max_live_parameters", 25'000'000);
  }
  const std::string_view gather = "zero_optimization.allgather_bucket_size";
  if (stage == 0 && d.given.contains(gather))
    d.report(note, idle, gather, "has no effect: stage 0 gathers no parameters");
  for (const char* name : {"param_persistence_threshold", "model_persistence_threshold",
                           "prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"}) {
    const std::string key = fmt::format("zero_optimization.stage3_{}", name);
    if (stage != 3 && d.given.contains(key))
      d.report(note, idle, key, "has no effect below stage 3");
  }
  if (const char* key = "zero_optimization.leaf_module"; stage != 3 && d.given.contains(key))
    d.report(note, idle, key, "has no effect below stage 3");
  if (const char* key = "deepshard.overlap_param_gather";
      d[key] == true && stage != 1 && stage != 2)
    d.report(note, idle, key, "has an effect only at stages 1 and 2");
  offload_rules(d, "offload_optimizer", true);
  offload_rules(d, "offload_param", stage == 3);
  if (d.options.client_optimizer && d["deepshard.decay_biases_and_norms"] == false) {
    d.report(error, invalid, "deepshard.decay_biases_and_norms",
             "cannot be applied to the application's optimizer; make its groups there");
  }
  if (d.options.client_optimizer && !d["deepshard.parameter_groups"].empty()) {
    d.report(error, invalid, "deepshard.parameter_groups",
             "cannot be applied to the application's optimizer; make its groups there");
  }
}

void activation_rules(Draft& d) {
  const auto no_effect_if_on = [&](std::string_view name, std::string_view why) {
    const std::string key = fmt::format("activation_checkpointing.{}", name);
    if (d[key] == true) d.advise(idle, key, "has no effect {}", why);
  };
  if (integer(d["tensor_parallel.autotp_size"]).value_or(1) <= 1) {
    no_effect_if_on(
        "partition_activations",
        "without tensor parallelism, since only those ranks hold equal activations; set "
        "tensor_parallel.autotp_size to 2 or more");
  }
  if (const Json& path = d["deepshard.activation_offload_path"];
      path.is_null() || path.get<std::string>().empty()) {
    no_effect_if_on("cpu_checkpointing",
                    "on a CPU device, where it frees nothing; there, set "
                    "deepshard.activation_offload_path to spill to disk");
  }
  if (const char* key = "activation_checkpointing.synchronize_checkpoint_boundary"; d[key] == true)
    d.report(note, idle, key, "has no effect on a CPU device, which never runs ahead");
  if (!d.given.contains(kBudget)) return;
  default_to(d, "deepshard.save_buffer_bytes", 0);
  if (d["deepshard.cpu.caching_allocator"] == false)
    d.report(
        error, invalid, kBudget,
        "needs deepshard.cpu.caching_allocator, which measures the memory; remove one of them");
}

void pipeline_rules(Draft& d) {
  constexpr std::string_view kMode = "deepshard.pipeline.checkpoint";
  constexpr std::string_view kInterval = "pipeline.activation_checkpoint_interval";
  constexpr std::string_view kBalance = "deepshard.pipeline.balance";
  if (d.rejected.contains("pipeline.stages")) return;
  const int64_t stages = std::max<int64_t>(1, integer(d["pipeline.stages"]).value_or(1));
  if (d[kInterval] > 0 || d.given.contains("activation_checkpointing") || d.given.contains(kBudget))
    default_to(d, kMode, "always");
  if (d[kInterval] > 0 && d[kMode] == "never")
    d.report(note, idle, kInterval, "has no effect: {} is never", kMode);
  if (!d[kBalance].is_null() && std::cmp_not_equal(d[kBalance].size(), stages))
    d.report(error, invalid, kBalance,
             "has {} entries, but needs one for each of the {} pipeline.stages", d[kBalance].size(),
             stages);
  if (d["pipeline.partition"] != "best" && (stages == 1 || !d[kBalance].is_null()))
    d.report(note, idle, "pipeline.partition", "has no effect: {}",
             stages == 1 ? "there is one stage" : "deepshard.pipeline.balance decides");
  for (const std::string_view key : {kInterval, std::string_view("deepshard.pipeline")}) {
    if (stages == 1 && d.given.contains(key) && d[key] != 0)
      d.report(note, idle, key,
               "has no effect with one stage, unless the model is a deepshard::Pipeline");
  }
  if (const auto count = integer(d["gradient_accumulation_steps"]); count && *count < stages) {
    d.advise(defaulted, "pipeline.stages",
             "is {}, and gradient_accumulation_steps only {}, so each stage waits for {}% of the "
             "time or more; use more, smaller micro-batches",
             stages, *count, 100 * (stages - 1) / (*count + stages - 1));
  }
}

/// Reports the keys of a block that are given while it is off. Returns whether it is on.
bool is_switched_on(Draft& d, std::string_view block,
                    std::initializer_list<std::string_view> names) {
  if (d[fmt::format("{}.enabled", block)] == true) return true;
  // A user who leaves `enabled` out has most likely forgotten it.
  const auto severity = d.given.contains(fmt::format("{}.enabled", block)) ? note : warning;
  for (const std::string_view name : names) {
    if (const std::string key = fmt::format("{}.{}", block, name); d.given.contains(key))
      d.report(severity, idle, key, "has no effect: {}.enabled is not true", block);
  }
  return false;
}

void sequence_and_expert_rules(Draft& d) {
  is_switched_on(d, "expert_parallel", {"autoep_size"});
  constexpr std::string_view kMegatron = "deepshard.megatron_sequence_parallel";
  if (d["activation_checkpointing.partition_activations"] == true) {
    default_to(d, kMegatron, false);
    if (d[kMegatron] == true && size_of(d, "tensor_parallel.autotp_size") > 1)
      d.report(error, invalid, kMegatron,
               "already leaves each rank only its part of the checkpointed inputs; remove it, or "
               "activation_checkpointing.partition_activations");
  }
  const bool splits_samples = size_of(d, "sequence_parallel_size") > 1;
  default_to(d, "deepshard.sequence_tiles",
             splits_samples && d.given.contains("activation_checkpointing") ? 8 : 1);
  if (!splits_samples && !divides_experts(d)) return;
  const char* const axis = splits_samples ? "sequence_parallel_size" : "expert_parallel";
  if (d["deepshard.adascale.enabled"] == true)
    d.report(error, unsupported, "deepshard.adascale.enabled",
             "needs each micro-batch's whole gradient on one rank; turn it off, or remove {}",
             axis);
  if (const Json& measure = d["pipeline.partition"];
      size_of(d, "pipeline.stages") > 1 && (measure == "time" || measure == "memory"))
    d.report(error, unsupported, "pipeline.partition",
             "measures the layers on one rank, which cannot run them alone with {}; choose best",
             axis);
}

void fp8_rules(Draft& d) {
  if (!is_switched_on(
          d, "deepshard.fp8",
          {"format", "scaling", "amax_history_len", "amax_compute_algo", "margin", "exclude"}))
    return;
  for (const char* key : {"deepshard.fp8.amax_history_len", "deepshard.fp8.amax_compute_algo"}) {
    if (d["deepshard.fp8.scaling"] == "current" && d.given.contains(key))
      d.report(note, idle, key, "has no effect: current scaling keeps no history");
  }
}

void adascale_rules(Draft& d) {
  if (!is_switched_on(d, "deepshard.adascale", {"scale", "smoothing"})) return;
  if (const Json& batch = d["train_batch_size"];
      !batch.is_null() && batch == d["train_micro_batch_size_per_gpu"])
    d.report(warning, idle, "deepshard.adascale.enabled",
             "has no effect: one micro-batch shows no variance; use more ranks, or "
             "gradient_accumulation_steps");
}

void monitor_rules(Draft& d) {
  constexpr std::array kCalls{"all_reduce", "all_gather",   "reduce_scatter", "broadcast",
                              "all_to_all", "send_receive", "barrier"};
  for (const Json& name : d["comms_logger.prof_ops"]) {
    const auto is_meant = [&](const char* call) {
      return name.get<std::string>().starts_with(call);
    };
    if (d["comms_logger.prof_all"] == false && std::ranges::none_of(kCalls, is_meant))
      d.report(warning, idle, "comms_logger.prof_ops", "names {}, which is not one of {}",
               show(name), fmt::join(kCalls, ", "));
  }
  if (d.given.contains("deepshard.timeline.steps") && d["deepshard.timeline.path"].is_null())
    d.report(warning, idle, "deepshard.timeline.steps",
             "has no effect without deepshard.timeline.path");
}

void refused_values(Draft& d) {
  const auto refuse = [&](std::string_view key, const Json& value) {
    if (d[key] == value)
      d.report(error, unsupported, key, "{} is not implemented; remove it", show(value));
  };
  refuse("gradient_allreduce_op", "sum");
  refuse("managed_gradient_accumulation", false);
}

}  // namespace

void apply_rules(Draft& draft) {
  for (auto* rules :
       {batch_rules, optimizer_rules, scheduler_rules, trainer_schedule_rules, precision_rules,
        loss_scale_rules, zero_rules, activation_rules, pipeline_rules, sequence_and_expert_rules,
        fp8_rules, adascale_rules, monitor_rules, refused_values, compare_combinations}) {
    rules(draft);
  }
  if (lookup(draft.document.root, "gradient_clipping").is_null()) {
    draft.report(note, defaulted, "gradient_clipping",
                 "is absent, so gradients are clipped at a norm of 1.0; set it to 0 for none");
  }
}

}  // namespace deepshard::config
